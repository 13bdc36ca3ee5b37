"""The parts of a `DecoderSpec` that describe a model that embeds or classifies."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EncoderSpec:
    """An encoder like BERT: positions are learned, attention is bidirectional, and a norm follows each sum.

    The tensor names are within a layer.
    """

    layers: str
    attention: tuple[str, str, str, str]  # queries, keys, values and output
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    classifier: tuple[str, str, str]  # a matrix, its activation and another matrix. {} stands for the prefix
    num_token_types: int = 0  # rows in its table of token types
    position_offset: int = 0  # the row of position 0 in its table of positions


@dataclass(frozen=True)
class PoolerDenseSpec:
    """One dense layer of a pooler."""

    name: str  # the prefix of its tensors' names
    activation: str = "Identity"
    file: str = ""  # the file that has its tensors, or "" for the checkpoint


@dataclass(frozen=True)
class LogitScoreSpec:
    """A reranker on a decoder, whose score is one token's logit, less another's if there is a second."""

    head: str  # the name of the LM head's tensor
    token_ids: tuple[int, ...]  # such as those of "yes" and "no"
    scale: float  # of the logits
    soft_cap: float | None


@dataclass(frozen=True)
class PoolerSpec:
    """How a sequence's final hidden states become one vector."""

    modes: tuple[str, ...]  # under sentence-transformers' names; their results are concatenated
    steps: tuple[PoolerDenseSpec | None, ...] = ()  # dense layers; None normalizes to length one
    output_size: int = 0  # of the vector
    normalize: bool = False  # whether to normalize last, after truncating to the requested dimensions
    labels: tuple[str, ...] = ()  # a classifier's name for each output
    sigmoid: bool = False  # whether a single label's score goes through a sigmoid
    is_multi_label: bool = False  # its labels do not exclude each other
    prompts: tuple[tuple[str, str], ...] = ()  # by name; the default's is ""
    lower_case: bool = False
    uses_chat_template: bool = False  # texts go through the chat template
    adds_generation_prompt: bool = False  # and the template then begins the assistant's turn
    logit_score: LogitScoreSpec | None = None  # in place of `steps`
