"""Image files for tests, and chats that hold them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from tokenyard.protocol.common_pb2 import ContentPart, Message


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def shape(kind, colour):
    draw = ImageDraw.Draw(picture := Image.new("RGB", (512, 512), "white"))
    draw.circle((256, 256), 150, colour) if kind == "circle" else draw.rectangle((106, 106, 406, 406), colour)
    return picture


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turn(*parts, role="user"):
    """Of texts, pictures and files."""
    files = [saved(part) if isinstance(part, Image.Image) else part for part in parts]
    return Message(role=role, parts=[ContentPart(**{"text" if isinstance(x, str) else "image": x}) for x in files])


def openai_turn(*parts):
    def spell(part):
        url = f"data:image/png;base64,{base64.b64encode(part.image).decode()}"
        return {"type": "image_url", "image_url": {"url": url}} if part.image else {"type": "text", "text": part.text}

    return {"role": "user", "content": [spell(part) for part in turn(*parts).parts]}


def normalized(image):
    """For each slice of an Image, what its tower takes: [3, height, width]."""
    mean, deviation = np.float32(image.mean), np.float32(image.deviation)
    for each in image.slices:
        values = np.frombuffer(each.pixels, "<i2") / 64 if each.fine else np.frombuffer(each.pixels, np.uint8)
        yield np.float32((values.reshape(each.height, each.width, 3) / 255 - mean) / deviation).transpose(2, 0, 1)
