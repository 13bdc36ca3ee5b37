"""The request bodies of the pooling routes."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    StrictInt,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from shoal.api.protocol.openai import MAX_CHOICES, ChatMessage, ModelScopedBody


def _as_batch(value: object) -> object:
    """Wraps one text or one list of ids as a batch of one."""
    is_single = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_single else value


def _document_text(document: object) -> object:
    return document.get("text") if isinstance(document, dict) else document


def _validate_without_copying_ids(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Passes a list of ints through. Pydantic would copy a batch's millions of ids, and hold the GIL meanwhile."""
    if isinstance(value, list) and all(type(token) is int for token in value):
        return value
    return validate(value)


TextOrTokenIds = Annotated[str | list[StrictInt], WrapValidator(_validate_without_copying_ids)]
InputBatch = Annotated[
    list[TextOrTokenIds], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True), BeforeValidator(_as_batch)
]
TextBatch = Annotated[
    list[Annotated[str, BeforeValidator(_document_text)]],
    Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
    BeforeValidator(_as_batch),
]


class PoolingBody(ModelScopedBody):
    """The fields that all pooling routes share."""

    truncate_prompt_tokens: int | None = Field(None, ge=-1, lt=2**31)  # -1 means the context length
    add_special_tokens: bool = True
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    timeout: float | None = Field(None, gt=0, le=1e9)
    cache_salt: str = Field("", max_length=1024)
    lora_path: str | None = None
    user: str | None = None


class PoolingInputBody(PoolingBody):
    """A pooling body with either a batch of inputs or one chat."""

    input: InputBatch | None = Field(None, validation_alias=AliasChoices("input", "text", "input_ids"))
    messages: list[ChatMessage] | None = Field(None, min_length=1, fail_fast=True)
    prompt_name: str | None = None

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise ValueError("give either input or messages")
        return self


class EmbeddingBody(PoolingInputBody):
    """The body of `/v1/embeddings`, `/pooling` and `/encode`."""

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    normalize: bool | None = Field(None, validation_alias=AliasChoices("normalize", "use_activation"))


class ClassifyBody(PoolingInputBody):
    """The body of `/classify`."""

    use_activation: bool = True


class RerankBody(PoolingBody):
    """The body of `/v1/rerank`."""

    query: str
    documents: TextBatch
    top_n: int = Field(0, ge=0)  # 0 for all
    return_documents: bool = True
    use_activation: bool = True


class ScoreBody(PoolingBody):
    """The body of `/v1/score` in vLLM's form: one query for all the documents, or one for each."""

    queries: TextBatch = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: TextBatch = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))
    use_activation: bool = True

    @model_validator(mode="after")
    def _check_query_count(self) -> Self:
        if len(self.queries) not in (1, len(self.documents)):
            raise ValueError(f"give one query, or one for each of the {len(self.documents)} documents")
        return self


class LabelScoreBody(PoolingBody):
    """The body of `/v1/score` in SGLang's form: a query, and items that are each joined to it."""

    query: TextOrTokenIds
    items: InputBatch
    label_token_ids: list[StrictInt] = Field([], fail_fast=True)
    apply_softmax: bool = False
    item_first: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(type(item) is not type(self.query) for item in self.items):
            raise ValueError("query and items must be all text, or all token ids")
        if len(self.items) * len(self.label_token_ids) > MAX_CHOICES:
            raise ValueError(f"items times labels is over the limit of {MAX_CHOICES}")
        return self

    @property
    def joined_inputs(self) -> list[Any]:
        """Each item joined with the query."""
        query: Any = self.query
        return [item + query if self.item_first else query + item for item in self.items]
