"""One version of a model's weights in a fleet's store: which bytes of which safetensors file are each tensor.

Versions share the files of the tensors that they have in common. The store's folder, with a manifest's name as
its revision, opens as any checkpoint does.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shoal.configs.engine import StartupError
from shoal.models.headers import Header
from shoal.models.hub import read_json

FORMAT_VERSION = 1
SUFFIX = ".weights.json"


@dataclass(frozen=True)
class Manifest:
    tensors: dict[str, Header]
    content: str = ""  # a hash of them all; a copy of the start-up checkpoint has none, and is known as that is

    def encode(self) -> bytes:
        tensors = {name: (h.file.name, h.dtype, h.shape, h.offset, h.checksum) for name, h in self.tensors.items()}
        return json.dumps({"version": FORMAT_VERSION, "content": self.content, "tensors": tensors}).encode()

    @cached_property
    def files(self) -> set[str]:
        return {file.name for file in {header.file for header in self.tensors.values()}}


def read_manifest(path: Path) -> Manifest:
    content = read_json(path)
    if (version := content.get("version")) != FORMAT_VERSION:
        raise StartupError(f"{path} has format version {version}; this release reads version {FORMAT_VERSION}")
    try:
        files = {file: path.with_name(file) for file in {entry[0] for entry in content["tensors"].values()}}
        tensors = {
            name: Header(files[file], dtype, tuple(shape), offset, checksum)
            for name, (file, dtype, shape, offset, checksum) in content["tensors"].items()
        }
        return Manifest(tensors, content["content"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise StartupError(f"{path} is no list of tensors") from None
