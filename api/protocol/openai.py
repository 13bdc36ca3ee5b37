"""Request bodies: OpenAI's fields and vLLM's extra ones. An unknown field is refused, never ignored."""

import itertools
import uuid
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from shoal.api.errors import quote_for_error
from shoal.api.grammar.constraints import StructuredOutputFields, forbid_additional_properties

MAX_N = 256
IMAGE_PLACEHOLDER = uuid.uuid4().hex  # stands for an image in a text; random, so that no client can write it
MAX_CHOICES = 2048  # prompts times n
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIAS = 4096
MAX_LOGPROB_TOKEN_IDS = 256  # at one position, unless --max-logprobs is higher
MAX_MESSAGES = 16_384
MAX_DETOKENIZE_TOKENS = 2**21
MAX_TOOLS = 512
MAX_DOCUMENTS = 1024
MAX_LOGITS_PROCESSORS = 16

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # of a message, in transformers' order of precedence
# The names under which clients put content into a message or a part of one. Any other field is an option or a label.
CONTENT_FIELDS = frozenset(
    {"content", "text", "context", "documents", "attachments", "file", "files", "file_id", "file_url", "file_data"}
    | {"image", "images", "image_url", "image_urls", "image_data", "video", "videos", "video_url"}
    | {"audio", "audios", "audio_url", "input_audio", "tools", "tool_calls", "function_call", "tool_responses"}
)

NonNegativeInt64 = Annotated[int, Field(ge=0, lt=2**63)]
NumTopLogprobs = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is the whole vocabulary; `--max-logprobs` is the limit
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
WeightVersionLabel = Annotated[
    str,
    Field(min_length=1, max_length=1024),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]
Penalty = Annotated[float, Field(ge=-2, le=2)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class StrictSchema(BaseModel):
    """A schema that refuses unknown fields, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class OrderedSchema(StrictSchema):
    """A schema that keeps the order of its fields, since a chat template may write them out as they came."""

    _order: list[str] = PrivateAttr([])

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        parsed = handler(value)
        if isinstance(value, dict):
            parsed._order = [key for key in value if value[key] is not None]
        return parsed

    def to_ordered_dict(self) -> dict[str, Any]:
        """Returns the fields that were given and are not null, in their original order."""
        return {key: getattr(self, key) for key in self._order}


def reject_unread_content(given: object, read: Collection[str]) -> None:
    """Raises ValueError if an object has content in a field that is not among those that are `read`."""
    if not isinstance(given, dict):
        return
    for key, value in given.items():
        if value and key in CONTENT_FIELDS and key not in read:
            raise ValueError(f"its {key!r} cannot reach the model; send that as a message or a part of its own")


class ModelScopedBody(StrictSchema):
    """A body that is addressed to one of the fleet's models."""

    model: str | None = None  # may be left out when only one is served


class StreamOptions(StrictSchema):
    """OpenAI's `stream_options`, with vLLM's `continuous_usage_stats`."""

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: Literal[False] | None = False


class ProcessorChoice(StrictSchema):
    """Selects a custom logits processor by name, with its arguments."""

    name: str
    args: dict[str, Any] = {}


class GenerationBody(ModelScopedBody, StructuredOutputFields):
    """The fields that completions and chats share.

    A sampling field that is left out takes its value from the model's generation config.
    """

    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: NonNegativeInt64 | None = None
    min_tokens: NonNegativeInt64 = 0
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_LOGIT_BIAS)
    stop: StopStrings = []
    stop_token_ids: list[StrictInt] = Field([], max_length=MAX_STOPS, fail_fast=True)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: NumTopLogprobs | None = None
    logprob_token_ids: TokenIds = []  # reported at each output position, in place of the most likely tokens
    weight_version: WeightVersionLabel | None = None  # no other version of the weights may generate a token
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False  # in logprobs, write a token as "token_id:ID"
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    timeout: float | None = Field(None, gt=0, le=1e9)  # seconds for the whole call
    cache_salt: str = Field("", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logits_processors: list[ProcessorChoice | str] = Field([], max_length=MAX_LOGITS_PROCESSORS)
    blend_documents: list[str] = Field([], max_length=MAX_DOCUMENTS, fail_fast=True)  # texts within the prompt
    blend_recompute: float = Field(0.2, ge=0, le=1)
    lora_path: str | None = None  # SGLang's way to name an adapter
    user: str | None = None  # a label, with no effect on the reply

    def get_num_top_logprobs(self) -> int | None:
        """Returns how many top logprobs to report beside each token's own, or None for no logprobs."""
        raise NotImplementedError


class CompletionBody(GenerationBody):
    """The body of `/v1/completions`."""

    prompt: list[Any]  # each a string or a list of token ids
    echo: bool = False
    logprobs: NumTopLogprobs | None = None
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, value: object) -> object:
        def is_single(prompt: object) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))

        if is_single(value):
            return [value]
        if isinstance(value, list) and all(map(is_single, value)):
            return value
        raise ValueError("it must be a string, a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is supported only when it equals n")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"prompts times n is {len(self.prompt) * self.n}; the limit is {MAX_CHOICES}")
        if self.logprob_token_ids and self.logprobs is None:
            raise ValueError("logprob_token_ids needs logprobs to be set")
        return self

    def get_num_top_logprobs(self) -> int | None:
        return self.logprobs


class FunctionCall(BaseModel):
    """The function and arguments of a tool call in a chat's history."""

    name: str
    arguments: str | dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_arguments(cls, value: Any) -> Any:
        if isinstance(value, dict) and not value.get("arguments"):
            for key in ("parameters", "args", "input"):
                if value.get(key):
                    raise ValueError(f"its {key!r} cannot reach the model; name that field 'arguments'")
        return value


class ToolCall(BaseModel):
    """A tool call in a chat's history."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ImageUrl(StrictSchema):
    """An image in a message, as a data URL or an HTTP URL."""

    url: str
    detail: Literal["auto", "high", "low"] | None = None


class ChatMessage(BaseModel):
    """One message of a chat.

    Other fields reach the template as they are, since clients send whole replies back as history.
    """

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None

    _images: list[ImageUrl] = PrivateAttr([])  # each has an IMAGE_PLACEHOLDER in the content

    @model_validator(mode="wrap")
    @classmethod
    def _take_images(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        message = handler(value)
        if isinstance(value, dict) and isinstance(parts := value.get("content"), list):
            message._images = [_parse_image_part(part) for part in parts if _is_image(part)]
        return message

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, value: object) -> object:
        """Joins content parts into one text, with a placeholder for each image and a newline between adjacent texts."""
        if not isinstance(value, list):
            return value
        pieces = []
        for is_image, parts in itertools.groupby(value, _is_image):
            if is_image:
                pieces.append(IMAGE_PLACEHOLDER * len(list(parts)))
            else:
                pieces.append("\n".join(map(_parse_text_part, parts)))
        return "".join(pieces)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _parse_image_part(part: dict[str, Any]) -> ImageUrl:
    reject_unread_content(part, ["image_url"])
    given = part.get("image_url")
    try:
        return ImageUrl.model_validate({"url": given} if isinstance(given, str) else given)
    except ValidationError:
        raise ValueError("an image_url part needs an object with a url, and perhaps a detail of low or high") from None


def _parse_text_part(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(part, dict) or kind not in ("text", "refusal"):
        raise ValueError(
            f"a content part of type {quote_for_error(kind)} is not supported; only text and image_url are"
        )
    reject_unread_content(part, [kind])
    text = part.get(kind)
    if not isinstance(text, str):
        raise ValueError(f"a {kind} part needs a string in {kind!r}")
    return text


class FunctionDefinition(OrderedSchema):
    """A function that the model may call."""

    name: str = Field(pattern=r"""^[^\s\x00-\x1f"'`<>()\[\]{},\\]{1,256}$""")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @field_validator("strict", mode="before")
    @classmethod
    def _null_is_false(cls, value: object) -> object:
        return value or False

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """The JSON Schema of its arguments, which is always an object's."""
        return forbid_additional_properties((self.parameters or {"properties": {}}) | {"type": "object"})

    def to_dict_with_defaults(self) -> dict[str, Any]:
        """Returns the definition with the fields that some templates cannot do without."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description or "", "parameters": parameters}


class ChatTool(OrderedSchema):
    """An entry of a chat's `tools`."""

    type: Literal["function"] = "function"
    function: FunctionDefinition

    def to_template_dict(self, filled: bool) -> dict[str, Any]:
        """Returns the tool as it was given. With `filled`, fields that were left out get their defaults."""
        entry = self.to_ordered_dict()
        if "type" not in entry:
            entry = {"type": self.type} | entry
        entry["function"] = self.function.to_ordered_dict()
        if filled:
            entry["function"] |= self.function.to_dict_with_defaults()
        return entry


class ChatAllowedTools(StrictSchema):
    """The tools that a reply may call, and whether it must call one."""

    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolsChoice(StrictSchema):
    """A `tool_choice` that limits the calls to some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: ChatAllowedTools


class Conversation(StrictSchema):
    """The fields that the chat template is given."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[ChatTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: ReasoningEffort | None = None

    _ignored_options: list[str] = PrivateAttr([])

    @property
    def ignored_options(self) -> list[str]:
        """The names of its options that have no effect on the model. They are known once it has been rendered."""
        return self._ignored_options

    @property
    def offered_tools(self) -> list[ChatTool]:
        """The tools that the prompt shows to the model."""
        return self.tools

    @property
    def offered_functions(self) -> list[FunctionDefinition]:
        """The functions of `offered_tools`."""
        return [entry.function for entry in self.offered_tools]

    @property
    def images(self) -> list[ImageUrl]:
        """The images of all the messages, in order."""
        return [image for message in self.messages for image in message._images]

    @model_validator(mode="after")
    def _check_one_ending(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message exclude each other")
        return self

    @model_validator(mode="after")
    def _check_content_given_once(self) -> Self:
        for key, given in (("documents", self.documents), ("tools", self.tools)):
            if given and self.chat_template_kwargs.get(key):
                raise ValueError(f"{key} and chat_template_kwargs.{key} exclude each other")
        return self


class ChatBody(GenerationBody, Conversation):
    """The body of `/v1/chat/completions`."""

    max_completion_tokens: NonNegativeInt64 | None = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | ChatTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    include_reasoning: bool = True
    store: Literal[False] = False
    # Labels and hints, with no effect on the reply:
    metadata: dict[str, Any] = {}
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    stream_reasoning: Literal[True] = True
    safety_identifier: str | None = None
    service_tier: Literal["auto", "default"] = "auto"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.logprob_token_ids and not self.logprobs:
            raise ValueError("logprob_token_ids needs logprobs to be true")
        names = [entry.function.name for entry in self.tools]
        if len(set(names)) < len(names):
            raise ValueError(f"two tools are named {quote_for_error(max(names, key=names.count))}")
        if unknown := set(self._chosen_tool_names or ()) - set(names):
            raise ValueError(f"tool_choice names {quote_for_error(min(unknown))}, which is not among the tools")
        if self.is_call_required and not self.callable_functions:
            raise ValueError("tool_choice asks for a call, and there are no tools")
        return self

    @property
    def offered_tools(self) -> list[ChatTool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def callable_functions(self) -> list[FunctionDefinition]:
        """The offered functions that `tool_choice` lets the reply call."""
        chosen = self._chosen_tool_names
        return [tool for tool in self.offered_functions if chosen is None or tool.name in chosen]

    @property
    def forced_tool_name(self) -> str | None:
        """The tool that `tool_choice` names, if it names one."""
        return self.tool_choice.function.name if isinstance(self.tool_choice, ChatTool) else None

    @property
    def is_call_required(self) -> bool:
        """True if `tool_choice` requires the reply to be a call."""
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("none", "auto")

    @property
    def _chosen_tool_names(self) -> list[str] | None:
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return [entry.function.name for entry in self.tool_choice.allowed_tools.tools]
        return [self.forced_tool_name] if self.forced_tool_name else None

    def get_num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TokenizePromptBody(ModelScopedBody):
    """The body of `/tokenize` for a text."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ModelScopedBody, Conversation):
    """The body of `/tokenize` for a chat."""

    return_token_strs: bool = False


class DetokenizeBody(ModelScopedBody):
    """The body of `/detokenize`."""

    tokens: list[StrictInt] = Field(max_length=MAX_DETOKENIZE_TOKENS, fail_fast=True)
