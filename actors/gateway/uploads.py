"""Taking a bucket of tensors from a trainer, as a request's body or from shared memory, into a file."""

import asyncio
import os
import stat
from pathlib import Path

from starlette.requests import ClientDisconnect, Request

from shoal.api.buckets import SHARED_FOLDER
from shoal.api.errors import ApiError

_BATCH = 4 << 20
_NO_PICKLE = (
    "the body must be a safetensors file. Shoal takes no pickle, such as SGLang's serialized_named_tensors or "
    "torch.save's, since loading one runs code; use safetensors.torch.save, or shoal.Client"
)


async def save_body(request: Request, path: Path, budget: int) -> None:
    """Raises ApiError. It reads a body that it refuses to the end, within the budget, so that the sender hears why."""
    too_large = ApiError(f"the body is larger than the budget of {budget} bytes")
    if int(request.headers.get("content-length", 0)) > budget:
        raise too_large
    parts: list[bytes] = []
    head, size, written = b"", 0, 0
    try:
        with path.open("wb") as file:
            async for part in request.stream():
                head, size = head + part[: 9 - len(head)], size + len(part)
                if size > budget:
                    raise too_large
                parts.append(part)
                if size - written >= _BATCH:
                    await asyncio.to_thread(file.writelines, parts)
                    parts, written = [], size
            await asyncio.to_thread(file.writelines, parts)
    except ClientDisconnect:
        raise ApiError("the body was cut short") from None
    except OSError as error:
        raise ApiError(f"the body could not be stored: {error}") from None
    if head[4:] != b"\0\0\0\0{":  # the end of a header's length, and the start of its JSON
        raise ApiError(_NO_PICKLE)


def sees_shared(name: str) -> bool:
    return os.access(os.path.join(SHARED_FOLDER, name), os.R_OK)


def save_shared(name: str, size: int, path: Path, budget: int) -> None:
    if size > budget:
        raise ApiError(f"the bucket is larger than the budget of {budget} bytes")
    try:
        handle = os.open(os.path.join(SHARED_FOLDER, name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(handle, "rb", buffering=0) as source, path.open("wb", buffering=0) as target:
            while size and stat.S_ISREG(os.fstat(handle).st_mode):
                if not (sent := os.sendfile(target.fileno(), source.fileno(), None, size)):
                    break
                size -= sent
    except OSError as error:
        raise ApiError(f"the bucket could not be taken from shared memory on the gateway's host: {error}") from None
    if size:
        raise ApiError("the shared memory is smaller than the bucket")
