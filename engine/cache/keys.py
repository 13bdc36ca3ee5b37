"""Computes the key of a KV page, which is a hash of everything that determines the page's content."""

from array import array

from shoal.engine.cache.allocator import hash_parts
from shoal.engine.request import Request
from shoal.models.key_format import describe
from shoal.models.long_context.config import REVISION


def page_keys(model_hash: bytes, request: Request, page_size: int) -> list[bytes]:
    """Returns the keys of a request's full pages, which are the same in every cache of that model."""
    keys = [root_key(model_hash, request)]
    tokens = array("i", request.prompt + request.output)
    for start in range(0, len(tokens) - page_size + 1, page_size):
        keys.append(page_key(keys[-1], tokens, start, page_size, request))
    return keys[1:]


def page_key(parent: bytes, tokens: "array[int]", start: int, page_size: int, request: Request) -> bytes:
    """Returns the key of the page that begins at `start`, given the key of the page before it.

    An image's tokens are all alike, so its hash goes into the page where each of its runs begins. From the page where
    Blend or sparse attention begins, a sequence's keys differ from those of exact attention.
    """
    parts = [parent, tokens[start : start + page_size].tobytes()]
    positions = range(start, start + page_size)
    for image in request.images:
        parts += [image.digest + (run - start).to_bytes(4, "little") for run in image.run_starts if run in positions]
    if request.documents and request.documents[0][0] in positions:
        parts += [b"blended", blend_key(request)]
    if request.sparse_from and request.sparse_from in positions:
        parts += [b"sparse", request.sparse_from.to_bytes(8, "little")]
    return hash_parts(*parts)


def root_key(model_hash: bytes, request: Request) -> bytes:
    """Returns the key that stands as the parent of a request's first page."""
    root = hash_parts(model_hash, request.cache_salt.encode(), request.adapter.encode())
    return hash_parts(root, b"prefilled by", request.prefilled_by) if request.prefilled_by else root


def blend_key(request: Request) -> bytes:
    """Returns a hash of the prompt up to the end of its last document, and of how it is blended.

    The tokens to recompute are chosen among all the documents, so the first one's KV depends on the last one's tokens.
    """
    tokens = array("i", request.prompt[: request.documents[-1][1]])
    return hash_parts(tokens.tobytes(), describe((REVISION, request.documents, request.recompute_ratio)).encode())
