"""The parts of a `DecoderSpec` that describe a vision tower and its images' tokens."""

from dataclasses import dataclass

from shoal.models.vision.geometry import ImageGeometry


@dataclass(frozen=True)
class BidirectionalImageSpec:
    """Attention in which each of an image's tokens also sees the later ones. One step must hold all of them."""

    max_tokens: int  # of one image
    only_in_windows: bool  # the layers without a sliding window stay causal


@dataclass(frozen=True)
class FusedRows:
    """A tensor of transformers' model that a checkpoint holds as some of the rows of a larger one."""

    name: str  # in transformers' model
    fused_name: str  # in the checkpoint
    span: range
    permutation: tuple[int, ...] = ()  # if set, transformers has each run of that many rows in this order

    def indices(self) -> list[int]:
        """Returns where each of transformers' rows is in the checkpoint's tensor."""
        order = self.permutation or (0,)
        return [start + offset for start in self.span[:: len(order)] for offset in order]


@dataclass(frozen=True)
class VisionSpec:
    """A model's vision tower, and how its features enter the decoder."""

    modules: tuple[tuple[str, str], ...]  # each module's name in the checkpoint, and its class in transformers
    num_params: int
    image_token_id: int  # the placeholder token that an image's features replace
    geometry: ImageGeometry
    num_deepstack_layers: int  # leading layers after each of which more image features are added
    mrope_axes: tuple[int, ...]  # under M-RoPE, each pair's axis: time (0), row (1) or column (2)
    mark_token_ids: tuple[int, ...] = ()  # the tokens that are {1}, {2} and so on in the geometry's placeholders
    template_token_id: int | None = None  # what a chat template writes for an image, if that is not its image token
    bidirectional: BidirectionalImageSpec | None = None
    fused_rows: tuple[FusedRows, ...] = ()  # the tower's tensors that the checkpoint does not hold by themselves
