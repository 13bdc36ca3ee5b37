"""Writes a trainer's bucket of tensors to a file, from a request's body or from shared memory."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from starlette.requests import ClientDisconnect, Request

from shoal.actors.storage.files import create_file
from shoal.api.errors import ApiError, to_api_error
from shoal.configs import private_files
from shoal.configs.errors import make_fleet_error

_WRITE_BATCH_BYTES = 4 << 20
_STALL_SECONDS = 60  # how long a sender may stall in the middle of a body
_NO_PICKLE = (
    "the body must be a safetensors file. Shoal loads no pickle, such as torch.save's, since that runs code; use "
    "safetensors.torch.save or shoal.Client, or send SGLang's serialized_named_tensors as application/json"
)


async def save_body(request: Request, path: Path, budget: int) -> None:
    """Writes a safetensors body of at most `budget` bytes to a file. Raises ApiError.

    It reads a body that it refuses to the end, within the budget, so that the sender receives the error.
    """
    too_large = ApiError(f"the body is larger than the budget of {budget} bytes")
    length = int(request.headers.get("content-length", 0))
    if length > budget:
        raise too_large
    parts: list[bytes] = []
    head = b""
    size = 0
    written = 0
    stream = request.stream()
    try:
        with create_file(path, length) as file:
            while (part := await asyncio.wait_for(anext(stream, None), _STALL_SECONDS)) is not None:
                head = head + part[: 9 - len(head)]
                size = size + len(part)
                if size > budget:
                    raise too_large
                parts.append(part)
                if size - written >= _WRITE_BATCH_BYTES:
                    await asyncio.to_thread(file.writelines, parts)
                    parts = []
                    written = size
            await asyncio.to_thread(file.writelines, parts)
            if size < length:  # a reused file's old bytes must not be taken for the rest of the body
                raise ClientDisconnect
    except (ClientDisconnect, TimeoutError):
        raise ApiError("the body was cut short") from None
    except OSError as error:
        private_files.remove_quietly(path)
        await _skip(stream)
        raise to_api_error(make_fleet_error(f"the body could not be stored: {error}", error)) from None
    if head[4:] != b"\0\0\0\0{":  # the end of a header's length, and the start of its JSON
        raise ApiError(_NO_PICKLE)


async def discard_body(request: Request) -> None:
    """Reads a body to its end, so that the sender of a large one still receives the refusal."""
    await _skip(request.stream())


async def _skip(stream: AsyncIterator[bytes]) -> None:
    with contextlib.suppress(ClientDisconnect, TimeoutError):
        async with asyncio.timeout(_STALL_SECONDS):
            async for _ in stream:
                pass


def can_open_shared_memory(shared: str) -> bool:
    """Returns whether this process can open a trainer's shared memory."""
    with contextlib.suppress(OSError), _open_shared(shared):
        return True
    return False


def save_shared_memory(shared: str, size: int, path: Path, budget: int) -> None:
    """Copies `size` bytes of a trainer's shared memory to a file. It blocks, and raises ApiError."""
    if size > budget:
        raise ApiError(f"the bucket is larger than the budget of {budget} bytes")
    try:
        source = _open_shared(shared)
    except OSError as error:
        raise ApiError(f"the bucket could not be taken from shared memory on the gateway's host: {error}") from None
    try:
        with source, create_file(path, size) as target:
            num_copied = 0
            while num_copied < size:  # within the kernel, since mapping the memory would take as long as the copy
                count = os.sendfile(target.fileno(), source.fileno(), num_copied, size - num_copied)
                if not count:
                    raise ApiError(f"the shared memory has fewer than {size} bytes")
                num_copied += count
    except OSError as error:
        raise to_api_error(make_fleet_error(f"the bucket could not be stored: {error}", error)) from None


def _open_shared(shared: str) -> BinaryIO:
    """Opens the memfd "name:pid:fd". The random name must match, so no other file of that process can be read."""
    name, process, descriptor = shared.split(":")
    found = os.open(f"/proc/{process}/fd/{descriptor}", os.O_PATH)
    try:
        own_path = f"/proc/self/fd/{found}"
        if os.readlink(own_path) != f"/memfd:{name} (deleted)":
            raise FileNotFoundError("there is none of that name")
        return open(own_path, "rb")
    finally:
        os.close(found)
