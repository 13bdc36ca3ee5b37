"""A manifest is one version of a model's weights in a fleet's store: it says where each tensor's bytes are.

Versions share the files of the tensors that they have in common. The store's folder, with a manifest's name as its
revision, opens as any checkpoint does.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shoal.configs.errors import StartupError
from shoal.models.loading.headers import ITEM_BYTES, TensorHeader
from shoal.models.loading.hub import read_json
from shoal.models.loading.normalization import normalize_name, normalize_tensors
from shoal.models.quantization.tensors import CheckpointQuant

# Version 1 has no "forms", and those of version 2 have no hints. A manifest is written in the lowest that holds it.
FORMAT_VERSION = 3
MANIFEST_SUFFIX = ".weights.json"


@dataclass(frozen=True)
class WeightManifest:
    """The tensors of one weight version."""

    tensors: dict[str, TensorHeader]
    weights_hash: str = ""  # empty for a copy of the start-up checkpoint, which is hashed as it is loaded
    # How the start-up checkpoint's matrices were quantized. Later versions are held in the same way.
    quant_forms: Mapping[str, CheckpointQuant] = field(default_factory=dict)

    def encode(self) -> bytes:
        """Returns the content of the manifest's JSON file."""
        tensors = {
            name: (header.file.name, header.dtype, header.shape, header.offset, header.checksum)
            for name, header in self.tensors.items()
        }
        content = {"version": 1, "content": self.weights_hash, "tensors": tensors}
        if any(form != form.without_hints() for form in self.quant_forms.values()):
            content |= {"version": 3, "forms": self.quant_forms}
        elif self.quant_forms:
            forms = {name: (form.kind, form.group_size, form.order_hash) for name, form in self.quant_forms.items()}
            content |= {"version": 2, "forms": forms}
        return json.dumps(content).encode()

    @cached_property
    def files(self) -> set[str]:
        """Returns the names of the files that its tensors are in."""
        return {file.name for file in {header.file for header in self.tensors.values()}}

    @cached_property
    def min_file_bytes(self) -> dict[Path, int]:
        """Returns the least size that each of its files must have."""
        ends: dict[Path, int] = {}
        for header in self.tensors.values():
            end = header.offset + (header.nbytes if header.dtype in ITEM_BYTES else 0)
            ends[header.file] = max(ends.get(header.file, 0), end)
        return ends


def is_layout_tensor(name: str, header: TensorHeader) -> bool:
    """Returns whether a quantized checkpoint's tensor is one of the small ones that may be read with its config.

    They are vectors, such as biases and GPTQ's groups, and 8-bit zero points.
    """
    return len(header.shape) <= 1 or (header.dtype == "I8" and name.endswith("_zero_point"))


def layout_files(tensors: Mapping[str, TensorHeader], quant_forms: Mapping[str, CheckpointQuant]) -> set[str]:
    """Returns the weight files that must be at hand to read a version's config. Only a quantized model has any."""
    if not quant_forms:
        return set()
    return {header.file.name for name, header in tensors.items() if is_layout_tensor(name, header)}


def read_manifest(path: Path) -> WeightManifest:
    """Reads a manifest's file. Raises StartupError if it is damaged or of a later format."""
    content = read_json(path)
    version = content.get("version")
    if version not in (1, 2, FORMAT_VERSION):
        raise StartupError(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}")
    try:
        files = {file: path.with_name(file) for file in {entry[0] for entry in content["tensors"].values()}}
        tensors = {
            name: TensorHeader(files[file], dtype, tuple(shape), offset, checksum)
            for name, (file, dtype, shape, offset, checksum) in content["tensors"].items()
        }
        forms = {normalize_name(name): CheckpointQuant(*fields) for name, fields in content.get("forms", {}).items()}
        return WeightManifest(normalize_tensors(tensors), content["content"], forms)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise StartupError(f"{path} is no list of tensors") from None
