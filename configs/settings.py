"""A fleet's settings, validated. Each field is a flag of `shoal serve` and a key of its config file."""

import contextlib
import dataclasses
import difflib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from pydantic import ByteSize, ConfigDict, TypeAdapter, ValidationError, field_validator
from pydantic.dataclasses import dataclass

from shoal.configs.credentials import redact_url
from shoal.configs.engine import EngineConfig, secret_setting, setting
from shoal.configs.errors import ShoalError, StartupError
from shoal.configs.stores import parse_store_urls

MAX_REPLICAS = 4096
PREFILL_ROLES = (False, True)  # of a model's replicas, by whether they only prefill

_CLOSED = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)
_KEY = {"min_length": 1, "pattern": r"^[!-~]+$"}
_URL_FIELDS = ("kv_store", "otlp_traces_endpoint")  # which may hold credentials

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, repr=False, config=_CLOSED)
class ModelSettings(EngineConfig):
    served_model_name: str | None = setting(None, "the name that clients use; default: MODEL", min_length=1)
    chat_template: str | None = setting(None, "a Jinja file to use in place of the model's template")
    tool_call_parser: str = setting("auto", "the format of tool calls, such as hermes; auto follows the template")
    reasoning_parser: str = setting(
        "auto", "the format of reasoning, such as think, or none; auto follows the template"
    )
    allow_image_host: tuple[str, ...] = setting(
        (), "a host that images may be fetched from, as NAME, NAME:PORT or *.NAME; it can be repeated", title="HOST"
    )
    max_image_bytes: int = setting(20 << 20, "the largest file of an image", ge=1)
    max_image_pixels: int = setting(50_000_000, "the most pixels in an image", ge=1, le=170_000_000)
    replicas: int = setting(1, "how many replicas to run", ge=1, le=MAX_REPLICAS)
    min_replicas: int | None = setting(None, "autoscale, down to this many; default: 1", ge=0, le=MAX_REPLICAS)
    max_replicas: int | None = setting(None, "autoscale, up to this many; default: --replicas", ge=1, le=MAX_REPLICAS)
    prefill_replicas: int = setting(0, "further replicas, that take only long prompts", ge=0, le=MAX_REPLICAS)
    min_prefill_replicas: int | None = setting(None, "as --min-replicas, for those", ge=0, le=MAX_REPLICAS)
    max_prefill_replicas: int | None = setting(None, "as --max-replicas, for those", ge=1, le=MAX_REPLICAS)
    prefill_tensor_parallel_size: int | None = setting(None, "for those; default: --tensor-parallel-size", ge=1)
    prefill_min_tokens: int = setting(256, "uncached tokens from which a prompt goes to a prefill replica", ge=1)
    scale_down_delay: float = setting(120.0, "seconds that a replica must be needless before it is stopped", ge=0)
    target_ttft: float = setting(2.0, "the mean seconds to a first token above which replicas are added", gt=0)
    target_tpot: float = setting(0.1, "the mean seconds between tokens above which replicas are added", gt=0)
    target_queued_tokens: int | None = setting(
        None, "waiting prompt tokens that call for one replica; default: 2048, or 16384 on an accelerator", ge=1
    )
    room_timeout: float | None = setting(
        None, "seconds before an old replica makes room for its successor; default: 3, or 600 if nodes may come", ge=2
    )
    routing: Literal["cache", "round-robin"] = setting("cache", "choose replicas by cached prefix and load, or in turn")
    queue_timeout: float | None = setting(None, "seconds that a call may queue before it gets 429; default: any", gt=0)
    hold_timeout: float = setting(300.0, "seconds that calls wait while there is no replica, before 503", gt=0)
    max_queued_requests: int = setting(8192, "most unfinished choices before new calls get 429", ge=1)
    rebalance: Literal["auto", "manual"] = setting("auto", "move experts when it pays, or only on /admin/rebalance")
    rank_timeout: float = setting(8.0, "seconds without answer or headway after which a replica is replaced", ge=1)
    pause_timeout: float = setting(300.0, "seconds of a trainer's silence that end its pause or its update", gt=0)
    enable_memory_saver: bool = setting(False, "say so in /server_info, as slime wants if it is to use sleep")
    lora_modules: tuple[str, ...] = setting((), "adapters, each as NAME=FOLDER or NAME=HUB_NAME", title="NAME=SOURCE")
    pinned_loras: tuple[str, ...] = setting((), "those of them to keep on the device", title="NAME")
    lora_tenants: tuple[str, ...] = setting(
        (), "bind an adapter to a tenant, so that no other can use it; it can be repeated", title="NAME=TENANT"
    )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def lora_sources(self) -> dict[str, str]:
        """The source of each, by name."""
        return dict(module.split("=", 1) for module in self.lora_modules)

    def tenants_of(self, adapter: str) -> set[str]:
        """Returns the tenants that the config binds an adapter to."""
        pairs = (binding.split("=", 1) for binding in self.lora_tenants)
        return {tenant for name, tenant in pairs if name == adapter}

    @property
    def replica_limits(self) -> tuple[int, int] | None:
        """The fewest and most replicas, if the model autoscales."""
        return _limits(self.min_replicas, self.max_replicas, self.replicas)

    @property
    def prefill_replica_limits(self) -> tuple[int, int] | None:
        return _limits(self.min_prefill_replicas, self.max_prefill_replicas, max(1, self.prefill_replicas))

    @property
    def has_mixed_layouts(self) -> bool:
        return self.prefill_tensor_parallel_size is not None

    def pool_limits(self, prefills: bool) -> tuple[int, int] | None:
        return self.prefill_replica_limits if prefills else self.replica_limits

    def clamp_replicas(self, size: int, prefills: bool = False) -> int:
        fewest, most = self.pool_limits(prefills) or (size, size)
        return min(max(size, fewest), most)

    def initial_replicas(self, prefills: bool) -> int:
        return self.clamp_replicas(self.prefill_replicas if prefills else self.replicas, prefills)

    def for_pool(self, prefills: bool) -> "ModelSettings":
        """As a replica of that pool has them."""
        parts = self.prefill_tensor_parallel_size if prefills else None
        return dataclasses.replace(self, tensor_parallel_size=parts) if parts else self

    @field_validator("lora_modules", "pinned_loras", "logits_processors", "kv_store", "allow_image_host", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        if isinstance(value, dict) and all(
            isinstance(source, str) and "=" not in str(n) for n, source in value.items()
        ):
            return [f"{name}={source}" for name, source in value.items()]
        return [value] if isinstance(value, str) else value

    @field_validator("lora_tenants", mode="before")
    @classmethod
    def _bindings(cls, value: object) -> object:
        """A config file may give a mapping from each adapter to one tenant or a list of them."""
        if isinstance(value, dict):
            tenants = {name: own if isinstance(own, list) else [own] for name, own in value.items()}
            if not all(own and all(own) for own in tenants.values()):
                raise ValueError("each adapter in it needs at least one tenant")
            value = [f"{name}={tenant}" for name, own in tenants.items() for tenant in own]
        bindings = [value] if isinstance(value, str) else value
        if isinstance(bindings, list | tuple) and not all(re.fullmatch(r"[^=]+=.+", str(one)) for one in bindings):
            raise ValueError("each must be NAME=TENANT")
        return bindings

    @field_validator("allow_image_host")
    @classmethod
    def _hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not re.fullmatch(r"((\*\.)?[a-z0-9][a-z0-9._-]*|\[[0-9a-f:]+\])(:\d+)?", host.lower()):
                raise ValueError(f"{host!r} must be NAME, NAME:PORT or *.NAME, with no scheme or path")
        return tuple(map(str.lower, hosts))

    @field_validator("lora_modules")
    @classmethod
    def _named_sources(cls, modules: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[^=\x00-\x1f\x7f]{1,256}=[^\x00]+", module) for module in modules):
            raise ValueError("each must be NAME=FOLDER or NAME=HUB_NAME")
        return modules

    @field_validator("logits_processors")
    @classmethod
    def _named_classes(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[\w.-]+=[^\x00]+:\w+", entry) for entry in entries):
            raise ValueError("each must be NAME=MODULE:CLASS or NAME=FILE.py:CLASS")
        if len({entry.partition("=")[0] for entry in entries}) < len(entries):
            raise ValueError("two have the same name")
        return entries

    @field_validator(
        "kv_cache_memory_bytes", "lora_memory_bytes", "max_image_bytes", "sparse_offload_bytes", mode="before"
    )
    @classmethod
    def _with_unit(cls, value: object) -> object:
        try:
            return int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value
        except ValidationError:
            raise ValueError("it must be a size such as 4GiB or 500MB") from None


@dataclass(frozen=True, kw_only=True, config=_CLOSED)
class Tenant:
    """The holder of an API key."""

    name: str = dataclasses.field(metadata={"min_length": 1, "max_length": 256})
    key: str = dataclasses.field(repr=False, metadata=_KEY)
    weight: float = setting(1.0, "its share of the tokens, while others wait too", ge=0.001, le=1e6)
    tokens_per_minute: int | None = setting(None, "its quota of prompt and output tokens", ge=1)
    priority: int = setting(0, "the best that its calls can have", ge=-(2**63), lt=2**63)


@dataclass(frozen=True, kw_only=True, config=_CLOSED)
class Settings:
    models: tuple[ModelSettings, ...]
    host: str = setting("127.0.0.1", "the address to listen on", min_length=1)
    port: int = setting(8000, "the port to listen on; 0 takes a free one", ge=0, le=65535)
    grpc_port: int | None = setting(None, "serve gRPC too, on this port of every interface", ge=1, le=65535)
    api_key: str | None = secret_setting(None, "the bearer token that clients must send; also $SHOAL_API_KEY", **_KEY)
    admin_key: str | None = secret_setting(None, "the bearer token for control routes; also $SHOAL_ADMIN_KEY", **_KEY)
    tenants: tuple[Tenant, ...] = setting((), "API keys with shares and quotas, as a JSON list; also $SHOAL_TENANTS")
    trust_network: bool = setting(False, "allow control routes off loopback without an admin key")
    allow_path: tuple[str, ...] = setting(
        (), "a folder that clients may name checkpoints and adapters in; it can be repeated", title="DIR"
    )
    ray_address: str | None = setting(None, "join this Ray cluster instead of starting one", min_length=1)
    detach: bool = setting(False, "leave the fleet running on the joined cluster; if it runs already, update it")
    wait_for_nodes: bool = setting(False, "let replicas that do not fit wait for Ray's autoscaler to add nodes")
    state_dir: str | None = setting(None, "a folder on Ray's head that keeps the fleet's state", min_length=1)
    gateways: int = setting(1, "how many processes take the HTTP traffic", ge=1, le=256)
    max_body_bytes: ByteSize = setting(ByteSize(32 << 20), "the largest request body", ge=1)
    gateway_memory_bytes: ByteSize = setting(
        ByteSize(2 << 30), "memory for the bodies, images and replies that one gateway has in flight", ge=1 << 20
    )
    client_timeout: float = setting(60.0, "seconds of a client's silence after which its connection is closed", gt=0)
    response_store_bytes: ByteSize = setting(ByteSize(1 << 30), "disk for stored responses and sessions", ge=1 << 16)
    shutdown_timeout: float = setting(30.0, "seconds that open requests get to finish at shutdown", ge=0)
    request_log: str | None = setting(None, "a file for a line of JSON about each call; - is stdout", min_length=1)
    otlp_traces_endpoint: str | None = secret_setting(None, "an OpenTelemetry collector, such as http://localhost:4318")

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _collector(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^/\s]+\S*|grpcs?://[^/\s]+:\d+/?", url):
            raise ValueError("it must be an http:// or https:// URL, or grpc://HOST:PORT or grpcs://HOST:PORT")
        return url

    @field_validator("allow_path", mode="before")
    @classmethod
    def _one_or_more(cls, value: object) -> object:
        folders = [value] if isinstance(value, str) else value
        if isinstance(folders, list) and "" in folders:
            raise ValueError("it must name a folder")
        return folders


MODEL_FIELDS = {field.name: field for field in dataclasses.fields(ModelSettings)}
FLEET_FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.name != "models"}


def settings_from_environment() -> dict[str, str]:
    """The settings that are secrets."""
    names = {key: f"SHOAL_{key.upper()}" for key in ("api_key", "admin_key", "tenants")}
    return {key: os.environ[name] for key, name in names.items() if name in os.environ}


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
    for number, entry in enumerate(entries, 1):
        given = entry if isinstance(entry, dict) else {"model": entry}
        name = given.get("served-model-name") or given.get("served_model_name") or given.get("model")
        with prefix_errors_with_model(str(name or f"model {number}")) if entry else contextlib.nullcontext():
            own = _named(given, list(MODEL_FIELDS))
            models.append(
                build_model_settings({key: v for key, v in (file | own | flags).items() if key in MODEL_FIELDS})
            )
    names = [model.name for model in models]
    if twice := {name for name in names if names.count(name) > 1}:
        raise StartupError(f"two models are named {min(twice)!r}; give each its own served-model-name")
    names += [module.partition("=")[0] for model in models for module in model.lora_modules]
    if twice := {name for name, count in Counter(names).items() if count > 1}:
        raise StartupError(f"the adapter {min(twice)!r} has the name of a model or of another adapter")
    fleet = {key: v for key, v in (file | flags).items() if key in FLEET_FIELDS}
    settings = _validated(Settings, fleet | {"models": models, "tenants": _tenants(fleet.get("tenants", []))})
    keys = [tenant.key for tenant in settings.tenants]
    if len({*keys} - {settings.api_key, settings.admin_key}) < len(keys):
        raise StartupError("each tenant needs a key of its own, other than the api-key and the admin-key")
    bound = {binding.partition("=")[2] for model in models for binding in model.lora_tenants}
    if unknown := bound - {tenant.name for tenant in settings.tenants}:
        raise StartupError(f"lora-tenants names {min(unknown)!r}, which is not among the tenants")
    if keys and not settings.admin_key:
        raise StartupError("tenants need an admin-key too, or each of them could control the fleet")
    if settings.grpc_port and not (settings.api_key or settings.tenants or settings.trust_network):
        raise StartupError("--grpc-port listens on every interface, so it needs --api-key or --trust-network")
    if settings.grpc_port == settings.port:
        raise StartupError("--grpc-port must differ from --port")
    if settings.detach and not (settings.ray_address and settings.port):
        raise StartupError("--detach needs --ray-address, and a --port other than 0")
    if settings.request_log == "-" and settings.ray_address:
        raise StartupError("on a joined cluster the gateways have no stdout of yours, so --request-log needs a file")
    if settings.wait_for_nodes and not settings.ray_address:
        raise StartupError("--wait-for-nodes needs --ray-address: the embedded cluster is one machine")
    return settings


@contextlib.contextmanager
def prefix_errors_with_model(name: str) -> Iterator[None]:
    """Puts a model's name before the errors that concern it, since a fleet may have several."""
    try:
        yield
    except ShoalError as error:
        raise StartupError(str(error) if str(error).startswith(f"{name}: ") else f"{name}: {error}") from None


def build_model_settings(values: Mapping[str, Any]) -> ModelSettings:
    if "model" not in values:
        raise StartupError("no model was given; name one, as in `shoal serve HuggingFaceTB/SmolLM2-135M-Instruct`")
    model = _validated(ModelSettings, _named(values, list(MODEL_FIELDS)))
    for pool, limits in (("", model.replica_limits), ("prefill-", model.prefill_replica_limits)):
        if limits and limits[0] > limits[1]:
            raise StartupError(f"min-{pool}replicas ({limits[0]}) is above max-{pool}replicas ({limits[1]})")
    if not parse_store_urls(model.kv_store) and model.kv_store_write != "through":
        raise StartupError("kv-store-write needs a kv-store")
    if not model.speculative and (model.num_speculative_tokens, model.speculative_length) != (
        EngineConfig.num_speculative_tokens,
        EngineConfig.speculative_length,
    ):
        raise StartupError("num-speculative-tokens and speculative-length need speculative")
    if model.speculative and 1 in (model.max_num_seqs, model.max_num_batched_tokens):
        raise StartupError("guesses count toward max-num-seqs and max-num-batched-tokens, so both must be above 1")
    if stray := set(model.pinned_loras) - model.lora_sources.keys():
        raise StartupError(f"pinned-loras has {min(stray)!r}, which is not among the lora-modules")
    if stray := {binding.partition("=")[0] for binding in model.lora_tenants} - model.lora_sources.keys():
        raise StartupError(f"lora-tenants has {min(stray)!r}, which is not among the lora-modules")
    return model


def _limits(fewest: int | None, most: int | None, size: int) -> tuple[int, int] | None:
    if fewest is None and most is None:
        return None
    fewest = 1 if fewest is None else fewest
    return fewest, most or max(fewest, size)


def _tenants(entries: object) -> list[Tenant]:
    try:
        entries = json.loads(entries) if isinstance(entries, str) else entries
    except json.JSONDecodeError as error:  # its message quotes none of the text, which holds keys
        after_comma = error.doc[: error.pos].rstrip().endswith(",") and error.doc.startswith(("]", "}"), error.pos)
        problem = "there is a trailing comma" if after_comma else error.msg.removesuffix(" at")
        where = f"line {error.lineno}, column {error.colno}"
        raise StartupError(f"`tenants` must be a list in JSON, and is malformed at {where}: {problem}") from None
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise StartupError("`tenants` must be a list of entries, each with a name and a key")
    tenants, known = [], [field.name for field in dataclasses.fields(Tenant)]
    for number, entry in enumerate(entries, 1):
        values = {str(key).replace("-", "_"): value for key, value in entry.items() if value is not None}
        if not {"name", "key"} <= values.keys() <= set(known):
            raise StartupError(
                f"tenant {number} needs a name and a key, and may have weight, tokens-per-minute and priority"
            )
        try:
            tenants.append(_validated(Tenant, values))
        except StartupError as error:
            raise StartupError(f"tenant {number}: {error}") from None
    if len({tenant.name for tenant in tenants}) < len(tenants):
        raise StartupError("two tenants have the same name")
    return tenants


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
            shown = re.sub(r"(?s)([:=\s]).+", r"\1***", str(key))  # a value may have run into its key
            raise StartupError(f"there is no setting {shown!r}; {hint}")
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
        if name.endswith("key"):
            raise StartupError(
                f"{name.replace('_', '-')} must be printable ASCII with no spaces, and not empty"
            ) from None
        value = first["input"]
        if name in _URL_FIELDS:
            value = redact_url(value) if isinstance(value, str) else "***"
        raise StartupError(f"{name.replace('_', '-')} cannot be {value!r}: {problem}") from None
