"""The layouts in which checkpoints publish a multi-token head, and the names under which its tensors are loaded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from shoal.models.spec import DecoderSpec

T = TypeVar("T")

MTPKind = Literal["mtp", "hyper_connected_mtp", "gated_streams_mtp"]

_TABLE_COPIES = ("embed_tokens.", "shared_head.head.")  # some heads store the target's tables again


@dataclass(frozen=True)
class MTPLayout:
    """Where a checkpoint keeps its first multi-token head, and which kind of head that is.

    The names are those after the family's renames. In them, `{next_layer}` is the name that a layer after the model's
    last would have, `{index}` is the index of one of the head's layers, and `{last}` is that of its last.
    """

    prefix: str  # of all its tensors
    modules: Mapping[str, str]  # the name after `prefix` of each module around its layers, by the name that is loaded
    layer: str = ""  # what follows `prefix` in the names of a layer's tensors
    kind: MTPKind = "mtp"
    carries_streams: bool = False  # its layer has the model's several residual streams, where others take their mean
    joins_feature_first: bool = False  # its `fc` reads the feature and then the token

    def is_in(self, spec: DecoderSpec, names: Collection[str]) -> bool:
        """Returns whether a checkpoint with tensors of those names has all of this layout's modules."""
        return all(any(name.startswith(module) for name in names) for module in self._module_names(spec))

    def head_tensors(self, spec: DecoderSpec, by_name: Mapping[str, T]) -> dict[str, T]:
        """Returns the head's entries of `by_name`, named as if it were a model of its own."""
        layers = {
            _resolve(self.prefix + self.layer, spec, index): f"model.layers.{index}."
            for index in range(_num_layers(spec))
        }
        renames = self._module_names(spec) | layers  # the modules come first, since a layer's prefix may cover them
        taken = {}
        for name, value in by_name.items():
            published = next(filter(name.startswith, renames), None)
            if published and not name.removeprefix(published).startswith(_TABLE_COPIES):
                taken[renames[published] + name.removeprefix(published)] = value
        return taken

    def _module_names(self, spec: DecoderSpec) -> dict[str, str]:
        """Returns the name that each module is loaded under, by its whole name in the checkpoint."""
        return {_resolve(self.prefix + published, spec): loaded for loaded, published in self.modules.items()}


MTP_LAYOUTS = {
    "DeepSeek-V3 and GLM": MTPLayout(
        prefix="{next_layer}.",
        modules={"token_norm": "enorm", "feature_norm": "hnorm", "fc": "eh_proj", "norm": "shared_head.norm"},
    ),
    "DeepSeek-V4": MTPLayout(
        prefix="mtp.layers.0.",
        modules={
            "token_norm": "enorm",
            "feature_norm": "hnorm",
            "token_proj": "e_proj",
            "feature_proj": "h_proj",
            "hyper_head": "hc_head",
            "norm": "norm",
        },
        kind="hyper_connected_mtp",
        carries_streams=True,
    ),
    "MiMo": MTPLayout(
        prefix="model.mtp_layers.0.",
        modules={
            "token_norm": "token_layernorm",
            "feature_norm": "hidden_layernorm",
            "fc": "input_proj",
            "norm": "final_layernorm",
        },
        joins_feature_first=True,
    ),
    "MiniMax M3": MTPLayout(
        prefix="model.mtp.layers.0.",
        modules={"token_norm": "enorm", "feature_norm": "hnorm", "fc": "eh_proj", "norm": "final_layernorm"},
        layer="transformer_layer.",
    ),
    "Nemotron 3": MTPLayout(
        prefix="mtp.layers.",
        modules={
            "token_norm": "0.enorm",
            "feature_norm": "0.hnorm",
            "fc": "0.eh_proj",
            "norm": "{last}.final_layernorm",
        },
        layer="{index}.",
    ),
    "Qwen3-Next and Qwen3.5": MTPLayout(
        prefix="mtp.",
        modules={
            "token_norm": "pre_fc_norm_embedding",
            "feature_norm": "pre_fc_norm_hidden",
            "fc": "fc",
            "norm": "norm",
        },
        layer="layers.0.",
    ),
    "Qwen 4": MTPLayout(
        prefix="mtp.",
        modules={
            "token_norm": "pre_fc_norm_embedding",
            "feature_norm": "pre_fc_norm_hidden",
            "token_proj": "fc_embedding",
            "feature_proj": "fc_hidden",
            "connection": "hyper_connection_mixer",
        },
        layer="layers.0.",
        kind="gated_streams_mtp",
        carries_streams=True,
    ),
}


def find_mtp_layout(spec: DecoderSpec, names: Collection[str]) -> MTPLayout | None:
    """Returns the layout of the multi-token head in a checkpoint with tensors of those names, if it has one."""
    return next((layout for layout in MTP_LAYOUTS.values() if layout.is_in(spec, names)), None)


def _num_layers(spec: DecoderSpec) -> int:
    return len(spec.mtp_block) or 1


def _resolve(name: str, spec: DecoderSpec, index: int = 0) -> str:
    return name.format(next_layer=spec.layer_name(len(spec.layers)), index=index, last=_num_layers(spec) - 1)
