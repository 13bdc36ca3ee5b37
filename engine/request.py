"""The requests that go into an engine and the outputs that come out. They are plain data, and cross processes too."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "error", "abort"]
MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]  # the parts of an engine's memory that sleep can release

INITIAL_WEIGHT_VERSION = "default"  # the label of the weights that a model starts with
# Of the errors that sampling can end a request with, only this one may be the fault of the machine.
NON_FINITE_LOGITS_ERROR = "the model's logits are not finite"


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How a request's tokens are sampled, when it stops, and which logprobs it reports."""

    max_tokens: int | None = None  # None, like any number too large, means to the end of the context
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()  # the model's end tokens stop it only if they are here
    logprobs: int | None = None  # alternatives to report beside each output token; None for no logprobs
    prompt_logprobs: int | None = None  # the same as `logprobs`, for each prompt token
    prompt_logprobs_start: int = 0  # the prompt's tokens up to and including this index need no logprob
    logprob_token_ids: tuple[int, ...] = ()  # tokens whose logprobs are reported beside each output token's
    # The same for the prompt: one row for all its tokens, or one for each token after `prompt_logprobs_start`.
    prompt_logprob_token_ids: tuple[tuple[int, ...], ...] = ()
    processed_logprobs: bool = False  # report output logprobs after bias, penalties and temperature
    truncated_logprobs: bool = False  # with `processed_logprobs`: also after top-k, top-p and min-p
    return_allowed_tokens: bool = False  # with `processed_logprobs`: truncate them, and report the tokens that pass
    return_logits: bool = False  # report logits in place of all logprobs
    return_routed_experts: bool = False  # report the chosen MoE experts with each logprob
    # With `return_routed_experts`: the prompt's tokens from this position on report theirs, with or without logprobs.
    routed_experts_start: int | None = None

    @property
    def prompt_entries_start(self) -> int | None:
        """The position whose logits or experts give the first of the prompt's `Logprob`s, or None if it has none."""
        logprobs_start = None if self.prompt_logprobs is None else self.prompt_logprobs_start
        return min((start for start in (logprobs_start, self.routed_experts_start) if start is not None), default=None)

    @property
    def max_alternatives(self) -> int:
        """The most logprobs that a position reports beside its own token's."""
        for_output = (self.logprobs or 0) + len(self.logprob_token_ids)
        for_prompt = (self.prompt_logprobs or 0) + max(map(len, self.prompt_logprob_token_ids), default=0)
        return max(for_output, for_prompt)

    def without_prompt_entries(self) -> "SamplingParams":
        """Returns a copy that reports nothing about the prompt's tokens."""
        return replace(self, prompt_logprobs=None, prompt_logprob_token_ids=(), routed_experts_start=None)


@dataclass(frozen=True, slots=True)
class PoolingParams:
    """Marks a request as one for a pooled vector, such as an embedding or a score."""

    second_segment_start: int | None = None  # where the second text of a pair begins


@dataclass(frozen=True, slots=True)
class PromptImage:
    """An image in a prompt, and the positions of its placeholder tokens."""

    data: bytes = field(repr=False)  # the image file
    low_detail: bool  # the request asked for low detail
    digest: bytes  # a hash of `data` and `low_detail`
    run_starts: tuple[int, ...]  # the position in the prompt of each run of the image's tokens
    run_length: int  # tokens in each run
    grid_columns: int = 0  # the width of the image's grid of tokens if the model uses M-RoPE, or else 0

    @property
    def runs(self) -> list[range]:
        return [range(start, start + self.run_length) for start in self.run_starts]


@dataclass(frozen=True, slots=True)
class Request:
    """One choice of one prompt. It holds all the request's state, so any engine can resume from it."""

    id: str
    prompt: list[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    choice: int = 0  # selects the sampling noise, so that choices with one seed differ
    output: list[int] = field(default_factory=list)  # what was generated before, when resuming
    priority: int = 0  # lower goes first
    cache_salt: str = ""
    max_chunk_tokens: int | None = None  # the most tokens that it may compute in one step
    resumes_from: str = ""  # the id of a request in another engine, whose KV snapshot may have been copied here
    adapter: str = ""  # the LoRA adapter's id, or its name until the gateway has resolved that
    grammar: str = ""  # the grammar that the output must follow
    logits_processors: tuple[tuple[str, str], ...] = ()  # custom processors: each one's name and JSON arguments
    session: str = ""  # the session for which the KV is to stay cached
    pooling: PoolingParams | None = None  # if set, the request yields a vector and no token
    # Empty unless the prompt's KV came from a prefill engine with other numerics. It is then that engine's model hash,
    # which enters the page keys, so that such KV is never mistaken for KV that was computed here.
    prefilled_by: bytes = b""
    images: tuple[PromptImage, ...] = ()  # in the prompt's order
    sparse_from: int = 0  # the position of the first token that may attend sparsely; 0 if none may
    documents: tuple[tuple[int, int], ...] = ()  # the spans of the prompt that are blended, in order
    recompute_ratio: float = 0.0  # the share of the documents' tokens that Blend recomputes
    weight_version: str = ""  # if set, the request is aborted as soon as its engine would run it under another label


@dataclass(slots=True)
class Logprob:
    """A token's logprob: unless asked otherwise, under the model itself, before penalties, bias and temperature."""

    logprob: float
    rank: int  # 1 for the most likely token
    top_logprobs: list[tuple[int, float]]  # the most likely tokens, best first
    allowed_token_ids: bytes = b""  # int32 ids
    routed_experts: bytes = b""  # int32 [layers, top_k]: the experts that the preceding token went through
    token_id_logprobs: list[tuple[int, float]] = field(default_factory=list)  # of the ids that the request named

    @classmethod
    def unscored(cls, routed_experts: bytes = b"") -> "Logprob":
        """Returns the entry of a prompt's token that is wanted only for its routed experts."""
        return cls(0.0, 0, [], routed_experts=routed_experts)

    @property
    def alternatives(self) -> list[tuple[int, float]]:
        """What OpenAI's routes list beside the token. As in vLLM, named ids take the place of the most likely."""
        return self.token_id_logprobs or self.top_logprobs


@dataclass(frozen=True, slots=True)
class PrefillResult:
    """What is known once the prompt has been computed. It comes with a request's first output."""

    cached_tokens: int
    queue_seconds: float
    prompt_logprobs: list[Logprob]  # of the prompt's tokens after `prompt_entries_start`, if they were asked for


@dataclass(slots=True)
class TokenOutput:
    """One token of a request, or its end, or both."""

    id: str
    token: int | None  # None only with a finish: max_tokens was 0, an abort or an error
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None
    prefill: PrefillResult | None = None
    error: str | None = None
    weight_version: str = ""  # the label of the weights that produced the token
    is_client_error: bool = False  # the error is the request's own fault
    pooled: bytes = b""  # a pooling request's vector, as float32


class StepCounters(NamedTuple):
    """Totals over some steps."""

    steps: int = 0
    rows: int = 0  # tokens computed
    pages: int = 0  # KV pages that attention read
    seconds: float = 0.0
    outputs: int = 0  # tokens that got logits
    keys: int = 0  # the sum of the computed tokens' positions, which is the number of keys before them

    def plus(self, other: "StepCounters", times: int = 1) -> "StepCounters":
        """Returns these totals with `times` times the other's added."""
        return StepCounters._make(total + times * addend for total, addend in zip(self, other, strict=True))


class SpeculationStats(NamedTuple):
    """Totals of the draft tokens that the target model has verified."""

    num_drafts: int = 0  # a draft is one sequence's draft tokens in one step
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0

    def plus(self, other: "SpeculationStats") -> "SpeculationStats":
        return SpeculationStats._make(map(sum, zip(self, other, strict=True)))


@dataclass(frozen=True, slots=True)
class EngineStats:
    """An engine's present load, and its totals since start-up."""

    running: int = 0
    waiting: int = 0
    # The share of pages that are in use, in whichever pool is fuller. A page that is only cached counts as free.
    kv_usage: float = 0.0
    kv_pages: int = 0
    page_size: int = 0
    preemptions: int = 0
    work: StepCounters = field(default_factory=StepCounters)  # since start-up
    drafts: SpeculationStats = field(default_factory=SpeculationStats)  # since start-up


def check_tokens(tokens: list[int], vocab_size: int, what: str) -> None:
    """Raises ValueError if a token id is outside the vocabulary. `what` names the list in the message."""
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        invalid = next(token for token in tokens if not 0 <= token < vocab_size)
        raise ValueError(f"{what} has token id {invalid}; this model's ids run from 0 to {vocab_size - 1}")


def check_request(request: Request, vocab_size: int, max_model_len: int) -> None:
    """Raises ValueError for a request that does not fit the model."""
    length = len(request.prompt) + len(request.output)
    if not request.prompt:
        raise ValueError("the prompt is empty")
    max_length = max_model_len if request.pooling else max_model_len - 1
    if length > max_length:
        raise ValueError(
            f"this model's maximum context length is {max_model_len} tokens, and the prompt has {length}; "
            f"shorten it to {max_length} or fewer"
        )
    check_tokens(request.prompt + request.output, vocab_size, "the prompt")
    ends = [0, *(end for span in request.documents for end in span), len(request.prompt)]
    if ends != sorted(set(ends)):
        raise ValueError("documents must be in order, each with some other token before and after it")
    sampling = request.sampling
    if request.documents and (request.images or sampling.prompt_entries_start is not None):
        raise ValueError("a prompt with blended documents can have neither images nor logprobs: most tokens do not run")
    check_tokens(list(sampling.logit_bias), vocab_size, "logit_bias")
    check_tokens(list(sampling.stop_token_ids), vocab_size, "stop_token_ids")
    rows = sampling.prompt_logprob_token_ids
    for token_ids in (sampling.logprob_token_ids, *rows):
        check_tokens(list(token_ids), vocab_size, "the list of ids to score")
    num_scored = max(0, len(request.prompt) - 1 - sampling.prompt_logprobs_start)
    if len(rows) not in (0, 1, num_scored):
        raise ValueError(f"prompt_logprob_token_ids has {len(rows)} rows, and {num_scored} prompt tokens are scored")
