"""A fleet's settings, validated. Each field is a flag of `shoal serve` and a key of its config file."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import ByteSize, ConfigDict, TypeAdapter, ValidationError, field_validator
from pydantic.dataclasses import dataclass

from shoal.configs.engine import EngineConfig, StartupError, setting

MAX_REPLICAS = 4096

_CLOSED = ConfigDict(extra="forbid", allow_inf_nan=False)
_KEY = {"min_length": 1, "pattern": r"^[!-~]+$"}

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, config=_CLOSED)
class ModelSettings(EngineConfig):
    served_model_name: str | None = setting(None, "the name that clients use; default: MODEL", min_length=1)
    chat_template: str | None = setting(None, "a Jinja file to use in place of the model's template")
    replicas: int = setting(1, "how many replicas to run", ge=1, le=MAX_REPLICAS)
    max_queued_requests: int = setting(8192, "most unfinished choices before new calls get 429", ge=1)
    rebalance: Literal["auto", "manual"] = setting("auto", "move experts when it pays, or only on /admin/rebalance")
    rank_timeout: float = setting(8.0, "seconds without answer or headway after which a replica is replaced", ge=1)

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @field_validator("kv_cache_memory_bytes", mode="before")
    @classmethod
    def _with_unit(cls, value: object) -> object:
        try:
            return int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value
        except ValidationError:
            raise ValueError("it must be a size such as 4GiB or 500MB") from None


@dataclass(frozen=True, kw_only=True, config=_CLOSED)
class Settings:
    models: tuple[ModelSettings, ...]
    host: str = setting("127.0.0.1", "the address to listen on", min_length=1)
    port: int = setting(8000, "the port to listen on; 0 takes a free one", ge=0, le=65535)
    api_key: str | None = setting(None, "the bearer token that clients must send; also $SHOAL_API_KEY", **_KEY)
    admin_key: str | None = setting(None, "the bearer token for control routes; also $SHOAL_ADMIN_KEY", **_KEY)
    trust_network: bool = setting(False, "allow control routes off loopback without an admin key")
    ray_address: str | None = setting(None, "join this Ray cluster instead of starting one", min_length=1)
    max_body_bytes: ByteSize = setting(ByteSize(32 << 20), "the largest request body", ge=1)
    shutdown_timeout: float = setting(30.0, "seconds that open requests get to finish at shutdown", ge=0)


MODEL_FIELDS = {field.name: field for field in dataclasses.fields(ModelSettings)}
FLEET_FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.name != "models"}


def build_settings(file: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """A model's key is taken from the flags, else its entry under `models`, else the file's top level."""
    file, flags = _named(file, [*FLEET_FIELDS, *MODEL_FIELDS, "models"]), dict(flags)
    entries = file.pop("models", None)
    if entries is None:
        entries = [{}]
    elif not (isinstance(entries, list) and entries):
        raise StartupError("`models` must be a list with one entry for each model")
    elif "model" in file | flags:
        raise StartupError("give one MODEL or a `models` list, not both")

    models = []
    for entry in entries:
        own = _named(entry if isinstance(entry, dict) else {"model": entry}, list(MODEL_FIELDS))
        models.append(model_settings({key: v for key, v in (file | own | flags).items() if key in MODEL_FIELDS}))
    names = [model.name for model in models]
    if twice := {name for name in names if names.count(name) > 1}:
        raise StartupError(f"two models are named {min(twice)!r}; give each its own served-model-name")
    return _validated(
        Settings, {key: v for key, v in (file | flags).items() if key in FLEET_FIELDS} | {"models": models}
    )


def model_settings(values: Mapping[str, Any]) -> ModelSettings:
    if "model" not in values:
        raise StartupError("no model was given; name one, as in `shoal serve HuggingFaceTB/SmolLM2-135M-Instruct`")
    return _validated(ModelSettings, _named(values, list(MODEL_FIELDS)))


def _named(values: Mapping[Any, Any], known: list[str]) -> dict[str, Any]:
    """Keys under their field names, whether written with hyphens or underscores. Null means unset."""
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name in FLEET_FIELDS and name not in known:
            raise StartupError(f"{key!r} is a setting of the whole fleet, not of one model")
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"did you mean {close[0].replace('_', '-')!r}?" if close else "`shoal serve --help` lists them"
            raise StartupError(f"there is no setting {key!r}; {hint}")
        if name in named:
            raise StartupError(f"the setting {key!r} is given twice")
        named[name] = value
    return {name: value for name, value in named.items() if value is not None}


def _validated(kind: type[T], values: dict[str, Any]) -> T:
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name, problem = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
        if name.endswith("_key"):
            raise StartupError(
                f"{name.replace('_', '-')} must be printable ASCII with no spaces, and not empty"
            ) from None
        raise StartupError(f"{name.replace('_', '-')} cannot be {first['input']!r}: {problem}") from None
