"""A chat with images, through a tokenizer and an engine in this process."""

import json

from tokenyard.common.net.tracing import Tracer
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.common.sources import FolderSource
from tokenyard.protocol.tokenizer_pb2 import EncodeRequest, TokenizerInfo
from tokenyard.tokenizer.images import load_images
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.service import TokenizerService

from .engines import SILENT, make_sequence, run


def open_tokenizer(folder, kwargs=None, **settings):
    """A function from turns to an EncodeResponse, which raises its refusals."""
    settings = TokenizerSettings(mm_processor_kwargs=kwargs and json.dumps(kwargs), **settings)
    tokenizer = load_tokenizer(str(folder), SILENT, settings)
    service = TokenizerService(None, Tracer("tokenizer", None), TokenizerInfo())
    service.load(tokenizer, load_images(FolderSource(str(folder), folder), tokenizer, settings), settings)

    def encode(*messages, chat=None, **request):
        return service._prepare(EncodeRequest(input={"messages": messages, "chat": chat}, **request))[0]

    return encode


def sequence_of(model, encoded, max_tokens=6, **sampling):
    sequence = make_sequence(model, list(encoded.token_ids), max_tokens, **sampling)
    sequence.images = list(encoded.image_places)
    sequence.features = {image.hash: model.engine.encoder.encode(image) for image in encoded.images}
    return sequence


def answer(model, encoded, max_tokens=6):
    return run(model, [sequence_of(model, encoded, max_tokens)])[0]
