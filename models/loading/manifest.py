"""One version of a model's weights in a fleet's store: which bytes of which safetensors file are each tensor.

Versions share the files of the tensors that they have in common. The store's folder, with a manifest's name as
its revision, opens as any checkpoint does.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shoal.configs.errors import StartupError
from shoal.models.loading.headers import ITEM_BYTES, TensorHeader
from shoal.models.loading.hub import read_json
from shoal.models.quantization.tensors import CheckpointQuant

FORMAT_VERSION = 2  # the first had no forms, and is still written where there are none
MANIFEST_SUFFIX = ".weights.json"


@dataclass(frozen=True)
class WeightManifest:
    tensors: dict[str, TensorHeader]
    weights_hash: str = ""  # a hash of them all; a copy of the start-up checkpoint has none, and is known as that is
    quant_forms: Mapping[str, CheckpointQuant] = field(
        default_factory=dict
    )  # that the start-up checkpoint's quantized matrices had

    def encode(self) -> bytes:
        tensors = {name: (h.file.name, h.dtype, h.shape, h.offset, h.checksum) for name, h in self.tensors.items()}
        later = {"version": FORMAT_VERSION, "forms": self.quant_forms} if self.quant_forms else {}
        return json.dumps({"version": 1, "content": self.weights_hash, "tensors": tensors} | later).encode()

    @cached_property
    def files(self) -> set[str]:
        return {file.name for file in {header.file for header in self.tensors.values()}}

    @cached_property
    def min_file_bytes(self) -> dict[Path, int]:
        """The least size that each of its files must have."""
        ends: dict[Path, int] = {}
        for header in self.tensors.values():
            end = header.offset + (header.nbytes if header.dtype in ITEM_BYTES else 0)
            ends[header.file] = max(ends.get(header.file, 0), end)
        return ends


def read_manifest(path: Path) -> WeightManifest:
    content = read_json(path)
    if (version := content.get("version")) not in (1, FORMAT_VERSION):
        raise StartupError(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}")
    try:
        files = {file: path.with_name(file) for file in {entry[0] for entry in content["tensors"].values()}}
        tensors = {
            name: TensorHeader(files[file], dtype, tuple(shape), offset, checksum)
            for name, (file, dtype, shape, offset, checksum) in content["tensors"].items()
        }
        return WeightManifest(
            tensors, content["content"], {name: CheckpointQuant(*own) for name, own in content.get("forms", {}).items()}
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise StartupError(f"{path} is no list of tensors") from None
