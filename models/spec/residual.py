"""The parts of a `DecoderSpec` that describe residual streams, and the embeddings that layers add to them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HyperConnectionSpec:
    """Several residual streams, joined to each sublayer by manifold-constrained hyper-connections."""

    num_streams: int
    sinkhorn_iters: int
    eps: float
    has_learned_head: bool  # the final norm reads a gated sum of the streams; otherwise it reads their mean

    @property
    def num_logits(self) -> int:
        """Returns the outputs of a sublayer's projection: gates to read and to write, and a matrix to mix with."""
        return (2 + self.num_streams) * self.num_streams

    def num_layer_params(self, hidden_size: int) -> int:
        """Returns the size of one layer's two connections."""
        return 2 * self.num_logits * self.num_streams * hidden_size


@dataclass(frozen=True)
class GatedResidualSpec:
    """Several residual streams, joined to each sublayer by Qwen 4's gated residual."""

    num_streams: int
    rank: int  # of the gates through which a sublayer reads

    def num_layer_params(self, hidden_size: int) -> int:
        """Returns the size of one layer's two connections."""
        return 2 * (2 * self.rank + self.num_streams) * self.num_streams * hidden_size


@dataclass(frozen=True)
class NgramEmbeddingSpec:
    """One of Qwen 4's n-gram embeddings. `NgramTable` explains its hash."""

    multipliers: tuple[int, ...]  # one for each token of the longest n-gram
    head_rows: tuple[int, ...]  # each head's rows of the table, which are a prime number
    num_rows: int  # of the whole table, with padding
    head_size: int
    conv_kernel_size: int
    eos_token_id: int

    @property
    def embedding_size(self) -> int:
        """Returns the channels of all the heads together."""
        return len(self.head_rows) * self.head_size


@dataclass(frozen=True)
class PerLayerInputSpec:
    """The per-layer embeddings of Gemma 4 E2B and E4B."""

    size: int  # channels in one layer's input
    image_token_row: int | None  # the row of their table for each token of an image
