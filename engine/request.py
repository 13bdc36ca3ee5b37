"""What goes into an engine and what comes out: plain data, which also crosses the wire."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "error", "abort"]
MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]  # of an engine's memory, that can sleep

INITIAL_WEIGHT_VERSION = "default"  # the label of the weights that a model starts with
NON_FINITE_LOGITS_ERROR = "the model's logits are not finite"  # the one error that may be the machine's fault


@dataclass(frozen=True, slots=True)
class SamplingParams:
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
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 0  # the prompt's tokens up to this one need no score
    processed_logprobs: bool = False  # score outputs after bias, penalties and temperature
    return_allowed_tokens: bool = False  # and after top-k, top-p and min-p too, with the tokens that those allowed
    return_routed_experts: bool = False  # with each score


@dataclass(frozen=True, slots=True)
class PoolingParams:
    second_segment_start: int | None = None  # where the second text of a pair begins


@dataclass(frozen=True, slots=True)
class PromptImage:
    data: bytes = field(repr=False)  # its file
    low_detail: bool  # in detail
    digest: bytes  # of those two
    run_starts: tuple[int, ...]  # of each run of its tokens in the prompt
    run_length: int  # of a run
    grid_columns: int = 0  # of its grid, if RoPE follows that

    @property
    def runs(self) -> list[range]:
        return [range(start, start + self.run_length) for start in self.run_starts]


@dataclass(frozen=True, slots=True)
class Request:
    """One choice of one prompt. This is all the state there is: any engine can take it from here."""

    id: str
    prompt: list[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    choice: int = 0
    output: list[int] = field(default_factory=list)  # what was generated before, when resuming
    priority: int = 0  # lower goes first
    cache_salt: str = ""
    max_chunk_tokens: int | None = None  # most rows that it takes in one step
    resumes_from: str = ""  # a request in another engine, whose inexact KV may have been brought for it
    adapter: str = ""  # its id; or its name, until the gateway has looked that up
    grammar: str = ""  # that its output must follow
    logits_processors: tuple[
        tuple[str, str], ...
    ] = ()  # the operator's, each by name and with a JSON object of arguments
    session: str = ""  # for which its KV is to stay cached
    pooling: PoolingParams | None = None  # it yields a vector, and no token
    prefilled_by: bytes = b""  # the model hash of a lane with other numerics. Such KV is cached apart from all other
    images: tuple[PromptImage, ...] = ()  # in the prompt's order
    sparse_from: int = 0  # the position of its first row that may attend sparsely; 0 if none may
    documents: tuple[tuple[int, int], ...] = ()  # the spans of the prompt that are blended, in order
    recompute_ratio: float = 0.0  # the share of their rows that runs


@dataclass(slots=True)
class Logprob:
    """A token's logprob: unless asked otherwise, under the model itself, before penalties, bias and temperature."""

    logprob: float
    rank: int  # 1 for the most likely token
    top_logprobs: list[tuple[int, float]]  # the most likely tokens, best first
    allowed_token_ids: bytes = b""  # int32 ids
    routed_experts: bytes = b""  # int32 [layers, top_k], that the token before it went through


@dataclass(frozen=True, slots=True)
class PrefillResult:
    """Comes with a request's first output."""

    cached_tokens: int
    queue_seconds: float
    prompt_logprobs: list[Logprob]  # of the prompt's tokens after `prompt_logprobs_start`, if they were asked for


@dataclass(slots=True)
class TokenOutput:
    id: str
    token: int | None  # None only with a finish: max_tokens was 0, an abort or an error
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None
    prefill: PrefillResult | None = None
    error: str | None = None
    weight_version: str = ""  # of the weights that made it
    is_client_error: bool = False  # the error is the request's own fault
    pooled: bytes = b""  # float32


class StepCounters(NamedTuple):
    """Steps, and what they took."""

    steps: int = 0
    rows: int = 0
    pages: int = 0  # that attention read
    seconds: float = 0.0
    outputs: int = 0  # rows that got logits
    keys: int = 0  # before each row, summed

    def plus(self, other: "StepCounters", times: int = 1) -> "StepCounters":
        return StepCounters._make(ours + times * theirs for ours, theirs in zip(self, other, strict=True))


class SpeculationStats(NamedTuple):
    """The guesses that the model has checked."""

    num_drafts: int = 0  # each is one sequence's in one step
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0

    def plus(self, other: "SpeculationStats") -> "SpeculationStats":
        return SpeculationStats._make(map(sum, zip(self, other, strict=True)))


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0  # the share of pages that requests hold, in the fuller pool; not of idle cached pages
    kv_pages: int = 0
    page_size: int = 0
    preemptions: int = 0
    work: StepCounters = field(default_factory=StepCounters)  # since start-up
    drafts: SpeculationStats = field(default_factory=SpeculationStats)  # likewise


def check_tokens(tokens: list[int], vocab_size: int, what: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        stray = next(token for token in tokens if not 0 <= token < vocab_size)
        raise ValueError(f"{what} has token id {stray}; this model's ids run from 0 to {vocab_size - 1}")


def check_request(request: Request, vocab_size: int, context: int) -> None:
    """Raises ValueError for a request that does not fit the model."""
    length = len(request.prompt) + len(request.output)
    if not request.prompt:
        raise ValueError("the prompt is empty")
    if length > (most := context if request.pooling else context - 1):
        raise ValueError(
            f"this model's maximum context length is {context} tokens, and the prompt has {length}; "
            f"shorten it to {most} or fewer"
        )
    check_tokens(request.prompt + request.output, vocab_size, "the prompt")
    ends = [0, *(end for span in request.documents for end in span), len(request.prompt)]
    if ends != sorted(set(ends)):
        raise ValueError("documents must be in order, each with some other token before and after it")
    if request.documents and (request.images or request.sampling.prompt_logprobs is not None):
        raise ValueError("a prompt with blended documents can have neither images nor logprobs: most rows do not run")
    check_tokens(list(request.sampling.logit_bias), vocab_size, "logit_bias")
    check_tokens(list(request.sampling.stop_token_ids), vocab_size, "stop_token_ids")
