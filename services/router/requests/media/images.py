"""Turns the image URLs of a conversation into bytes, which are all that a tokenizer is given."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ....common.errors import Diagnosis, RequestError, quoted
from ....common.requests.limits import MAX_FETCH_SECONDS, MAX_IMAGES, MAX_REQUEST_BYTES
from ....common.settings.router import RouterSettings
from ....protocol.common_pb2 import ContentPart, Message
from ...records.memory import MemoryBudget, Reservation
from .files import BadImage, check_size, read_data_url, read_file_url
from .web import fetch, host_name

_LOADS_AT_ONCE = 8  # For one request.
_LONGEST_URL = 16 * 1024  # It does not apply to data: URLs.


class Images:
    def __init__(self, settings: RouterSettings, memory: MemoryBudget) -> None:
        self._memory = memory
        self._decoder = ThreadPoolExecutor(1)  # More would only keep the event loop waiting longer for the GIL.
        self._hosts = frozenset(map(_allowed_host, settings.allowed_media_domains))
        self._folder = _allowed_folder(settings.allowed_local_media_path) if settings.allowed_local_media_path else None

    @contextlib.asynccontextmanager
    async def loaded(self, messages: Sequence[Message], most: int) -> AsyncIterator[None]:
        """Replace the URLs in `messages` with bytes, which count against the memory budget until the block ends."""
        parts = {
            f"messages[{i}].content[{j}]": part
            for i, message in enumerate(messages)
            for j, part in enumerate(message.parts)
            if part.WhichOneof("part") in ("image", "image_url")
        }
        if len(parts) > most:
            raise RequestError(list(parts)[most], _too_many(len(parts), most))
        reservation = Reservation(self._memory)
        try:
            if parts:
                await self._load_all(parts, reservation)
            yield
        finally:
            reservation.release()

    async def _load_all(self, parts: dict[str, ContentPart], reservation: Reservation) -> None:
        """Load them concurrently. The first that fails cancels the others."""
        deadline, turns = asyncio.get_running_loop().time() + MAX_FETCH_SECONDS, asyncio.Semaphore(_LOADS_AT_ONCE)
        most = reservation.size + MAX_REQUEST_BYTES

        def count(size: int) -> None:
            if reservation.size + size > most:
                raise BadImage(f"with it, the request's images are over the limit of {MAX_REQUEST_BYTES >> 20} MiB")
            reservation.grow(size)

        async def load(field: str, part: ContentPart) -> None:
            try:
                async with turns:
                    if part.HasField("image_url"):
                        part.image = await self._read(part.image_url, deadline, count)
                    else:
                        count(len(part.image))
                check_size(len(part.image))
            except BadImage as error:
                raise RequestError(field, str(error)) from None
            except TimeoutError:
                raise RequestError(field, f"the image did not arrive within {MAX_FETCH_SECONDS} s") from None

        try:
            async with asyncio.TaskGroup() as tasks:
                for field, part in parts.items():
                    tasks.create_task(load(field, part))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _read(self, url: str, deadline: float, count: Callable[[int], None]) -> bytes:
        scheme = url[:6].lower()
        if scheme.startswith("data:"):
            image = await asyncio.get_running_loop().run_in_executor(self._decoder, read_data_url, url)
        elif not scheme.startswith(("http:", "https:", "file:")):
            raise BadImage(f"its URL must start with data:, http:, https: or file:, and {quoted(url[:40])} does not")
        elif len(url) > _LONGEST_URL:
            raise BadImage(f"its URL has more than {_LONGEST_URL} characters")
        else:
            async with asyncio.timeout_at(deadline):
                if not scheme.startswith("file:"):
                    return await fetch(url, self._hosts, count)
                image = await asyncio.to_thread(read_file_url, url, self._folder)
        count(len(image))
        return image


def _too_many(count: int, most: int) -> str:
    if not most:
        return "this server takes no images: it reads only this model's text, or has --limit-mm-per-prompt image=0"
    flag = " (--limit-mm-per-prompt)" if most < MAX_IMAGES else ""
    return f"this server takes at most {most} in a prompt{flag}, and there are {count} images"


def _allowed_host(text: str) -> str:
    with contextlib.suppress(ValueError):
        if "*" not in text and (host := host_name(text)):
            return host
    raise Diagnosis(
        f"{quoted(text)} is not a host",
        where="reading --allowed-media-domains",
        because="it takes whole names or addresses, with no scheme, port, path or wildcard",
        fix="give each as images.example.com is written",
    )


def _allowed_folder(text: str) -> Path:
    if not os.path.isdir(text):
        raise Diagnosis(
            f"{text} is not a folder",
            where="reading --allowed-local-media-path",
            because="images are read only from within that folder, by the router",
            fix="name a folder on the router's machine",
        )
    return Path(text).resolve()
