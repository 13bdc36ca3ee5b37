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
DEFAULT_MAX_LOGPROBS = 20  # OpenAI's limit
PREFILL_ROLES = (False, True)  # the two pools of a model's replicas, by whether they only prefill

_STRICT_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)
_KEY_BOUNDS = {"min_length": 1, "pattern": r"^[!-~]+$"}
_URL_FIELDS = ("kv_store", "otlp_traces_endpoint")  # the fields that may hold credentials

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, repr=False, config=_STRICT_CONFIG)
class ModelSettings(EngineConfig):
    """The settings of one served model: those of its engines, and how it is parsed, scaled and routed to."""

    served_model_name: str | None = setting(None, "the model name that clients use; default: MODEL", min_length=1)
    chat_template: str | None = setting(None, "a Jinja file to use in place of the model's chat template")
    tool_call_parser: str = setting("auto", "the format of tool calls, such as hermes; auto follows the chat template")
    reasoning_parser: str = setting(
        "auto", "the format of reasoning, such as think, or none; auto follows the chat template"
    )
    allow_image_host: tuple[str, ...] = setting(
        (), "a host that images may be fetched from, as NAME, NAME:PORT or *.NAME; it can be repeated", title="HOST"
    )
    max_image_bytes: int = setting(20 << 20, "the maximum file size of an image", ge=1)
    max_image_pixels: int = setting(50_000_000, "the maximum number of pixels in an image", ge=1, le=170_000_000)
    max_logprobs: int = setting(
        DEFAULT_MAX_LOGPROBS,
        "the most top logprobs that a request may ask for at each position; -1 for the whole vocabulary",
        ge=-1,
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"] = setting(
        "raw_logprobs",
        "what is reported as logprobs, except by /generate; "
        "processed values come after bias, penalties, temperature, top-k, top-p and min-p",
    )
    replicas: int = setting(1, "the number of replicas to run", ge=1, le=MAX_REPLICAS)
    min_replicas: int | None = setting(
        None, "autoscale, with at least this many replicas; default: 1", ge=0, le=MAX_REPLICAS
    )
    max_replicas: int | None = setting(
        None, "autoscale, with at most this many replicas; default: --replicas", ge=1, le=MAX_REPLICAS
    )
    prefill_replicas: int = setting(
        0,
        "the number of additional replicas that only prefill long prompts (disaggregated prefill)",
        ge=0,
        le=MAX_REPLICAS,
    )
    min_prefill_replicas: int | None = setting(
        None, "autoscale the prefill replicas, with at least this many; default: 1", ge=0, le=MAX_REPLICAS
    )
    max_prefill_replicas: int | None = setting(
        None,
        "autoscale the prefill replicas, with at most this many; default: --prefill-replicas",
        ge=1,
        le=MAX_REPLICAS,
    )
    prefill_tensor_parallel_size: int | None = setting(
        None, "the tensor-parallel size of the prefill replicas; default: --tensor-parallel-size", ge=1
    )
    prefill_min_tokens: int = setting(
        256, "send a prompt to a prefill replica if it has at least this many uncached tokens", ge=1
    )
    scale_down_delay: float = setting(
        120.0, "the seconds for which a replica must be unneeded before the autoscaler stops it", ge=0
    )
    target_ttft: float = setting(
        2.0, "the autoscaler adds replicas above this mean time to first token, in seconds", gt=0
    )
    target_tpot: float = setting(
        0.1, "the autoscaler adds replicas above this mean time per output token, in seconds", gt=0
    )
    target_queued_tokens: int | None = setting(
        None,
        "the autoscaler's target of queued prompt tokens per replica; default: 2048, or 16384 on an accelerator",
        ge=1,
    )
    room_timeout: float | None = setting(
        None,
        "the seconds that a replacement replica waits for resources before an old replica is stopped to free them; "
        "default: 3, or 600 if the cluster may add nodes",
        ge=2,
    )
    routing: Literal["cache", "round-robin"] = setting(
        "cache", "how a request's replica is chosen: by cached prefix and load, or in turn"
    )
    queue_timeout: float | None = setting(
        None, "the seconds that a request may queue before it gets 429; default: no limit", gt=0
    )
    hold_timeout: float = setting(
        300.0, "the seconds that a request waits while there is no replica, before it gets 503", gt=0
    )
    max_queued_requests: int = setting(
        8192, "the maximum number of unfinished requests, counting each of n samples, before new ones get 429", ge=1
    )
    rebalance: Literal["auto", "manual"] = setting(
        "auto", "when MoE experts are rebalanced across ranks: whenever it pays off, or only on /admin/rebalance"
    )
    rank_timeout: float = setting(
        8.0, "the seconds without an answer or progress from a rank before its replica is replaced", ge=1
    )
    pause_timeout: float = setting(
        300.0, "the seconds without a call from a trainer before its pause or weight update is ended", gt=0
    )
    enable_memory_saver: bool = setting(
        False, "report enable_memory_saver in /server_info, which slime needs before it uses sleep"
    )
    lora_modules: tuple[str, ...] = setting(
        (), "LoRA adapters to load at start, each as NAME=FOLDER or NAME=HUB_NAME", title="NAME=SOURCE"
    )
    pinned_loras: tuple[str, ...] = setting(
        (), "adapters from --lora-modules that always stay on the device", title="NAME"
    )
    lora_tenants: tuple[str, ...] = setting(
        (),
        "bind a LoRA adapter to a tenant, so that other tenants cannot use it; it can be repeated",
        title="NAME=TENANT",
    )

    @property
    def name(self) -> str:
        """The model name that clients use."""
        return self.served_model_name or self.model

    @property
    def lora_sources(self) -> dict[str, str]:
        """The folder or hub name of each adapter in `lora_modules`, by the adapter's name."""
        return dict(module.split("=", 1) for module in self.lora_modules)

    def tenants_of(self, adapter: str) -> set[str]:
        """Returns the tenants that the config binds an adapter to."""
        pairs = (binding.split("=", 1) for binding in self.lora_tenants)
        return {tenant for name, tenant in pairs if name == adapter}

    @property
    def replica_limits(self) -> tuple[int, int] | None:
        """The minimum and maximum number of replicas, or None if the model does not autoscale."""
        return _autoscaling_limits(self.min_replicas, self.max_replicas, self.replicas)

    @property
    def prefill_replica_limits(self) -> tuple[int, int] | None:
        """The minimum and maximum number of prefill replicas, or None if they do not autoscale."""
        return _autoscaling_limits(self.min_prefill_replicas, self.max_prefill_replicas, max(1, self.prefill_replicas))

    @property
    def has_mixed_layouts(self) -> bool:
        return self.prefill_tensor_parallel_size is not None

    def pool_limits(self, prefills: bool) -> tuple[int, int] | None:
        """Returns the autoscaling limits of the prefill pool or of the main pool, or None if it has a fixed size."""
        return self.prefill_replica_limits if prefills else self.replica_limits

    def clamp_replicas(self, size: int, prefills: bool = False) -> int:
        """Returns the number of replicas nearest to `size` that the pool's limits allow."""
        minimum, maximum = self.pool_limits(prefills) or (size, size)
        return min(max(size, minimum), maximum)

    def initial_replicas(self, prefills: bool) -> int:
        """Returns the number of replicas that the pool starts with."""
        return self.clamp_replicas(self.prefill_replicas if prefills else self.replicas, prefills)

    def for_pool(self, prefills: bool) -> "ModelSettings":
        """Returns the settings that a replica of the prefill pool or of the main pool runs with."""
        tp_size = self.prefill_tensor_parallel_size if prefills else None
        return dataclasses.replace(self, tensor_parallel_size=tp_size) if tp_size else self

    @field_validator("lora_modules", "pinned_loras", "logits_processors", "kv_store", "allow_image_host", mode="before")
    @classmethod
    def _to_list(cls, value: object) -> object:
        """Accepts one string, or a mapping from names to sources, in place of a list."""
        if isinstance(value, dict) and all(
            isinstance(source, str) and "=" not in str(n) for n, source in value.items()
        ):
            return [f"{name}={source}" for name, source in value.items()]
        return [value] if isinstance(value, str) else value

    @field_validator("lora_tenants", mode="before")
    @classmethod
    def _parse_tenant_bindings(cls, value: object) -> object:
        """A config file may give a mapping from each adapter to one tenant or a list of them."""
        if isinstance(value, dict):
            tenants = {name: names if isinstance(names, list) else [names] for name, names in value.items()}
            if not all(names and all(names) for names in tenants.values()):
                raise ValueError("each adapter in it needs at least one tenant")
            value = [f"{name}={tenant}" for name, names in tenants.items() for tenant in names]
        bindings = [value] if isinstance(value, str) else value
        if isinstance(bindings, list | tuple) and not all(
            re.fullmatch(r"[^=]+=.+", str(binding)) for binding in bindings
        ):
            raise ValueError("each must be NAME=TENANT")
        return bindings

    @field_validator("allow_image_host")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not re.fullmatch(r"((\*\.)?[a-z0-9][a-z0-9._-]*|\[[0-9a-f:]+\])(:\d+)?", host.lower()):
                raise ValueError(f"{host!r} must be NAME, NAME:PORT or *.NAME, with no scheme or path")
        return tuple(map(str.lower, hosts))

    @field_validator("lora_modules")
    @classmethod
    def _check_lora_modules(cls, modules: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[^=\x00-\x1f\x7f]{1,256}=[^\x00]+", module) for module in modules):
            raise ValueError("each must be NAME=FOLDER or NAME=HUB_NAME")
        return modules

    @field_validator("logits_processors")
    @classmethod
    def _check_logits_processors(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[\w.-]+=[^\x00]+:\w+", entry) for entry in entries):
            raise ValueError("each must be NAME=MODULE:CLASS or NAME=FILE.py:CLASS")
        if len({entry.partition("=")[0] for entry in entries}) < len(entries):
            raise ValueError("two have the same name")
        return entries

    @field_validator(
        "kv_cache_memory_bytes", "lora_memory_bytes", "max_image_bytes", "sparse_offload_bytes", mode="before"
    )
    @classmethod
    def _parse_byte_size(cls, value: object) -> object:
        try:
            return int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value
        except ValidationError:
            raise ValueError("it must be a size such as 4GiB or 500MB") from None


@dataclass(frozen=True, kw_only=True, config=_STRICT_CONFIG)
class Tenant:
    """The holder of an API key, with its share of the fleet."""

    name: str = dataclasses.field(metadata={"min_length": 1, "max_length": 256})
    key: str = dataclasses.field(repr=False, metadata=_KEY_BOUNDS)
    weight: float = setting(
        1.0, "the tenant's share of the tokens while other tenants are waiting too", ge=0.001, le=1e6
    )
    tokens_per_minute: int | None = setting(None, "the tenant's quota of prompt and output tokens", ge=1)
    priority: int = setting(0, "the best priority that the tenant's requests can have", ge=-(2**63), lt=2**63)


@dataclass(frozen=True, kw_only=True, config=_STRICT_CONFIG)
class Settings:
    """The settings of a whole fleet: its models, and what they share."""

    models: tuple[ModelSettings, ...]
    host: str = setting("127.0.0.1", "the address to listen on", min_length=1)
    port: int = setting(8000, "the port to listen on; 0 picks a free one", ge=0, le=65535)
    grpc_port: int | None = setting(None, "serve gRPC too, on this port of every interface", ge=1, le=65535)
    api_key: str | None = secret_setting(
        None, "the bearer token that clients must send; also $SHOAL_API_KEY", **_KEY_BOUNDS
    )
    admin_key: str | None = secret_setting(
        None, "the bearer token for control routes; also $SHOAL_ADMIN_KEY", **_KEY_BOUNDS
    )
    tenants: tuple[Tenant, ...] = setting((), "API keys with shares and quotas, as a JSON list; also $SHOAL_TENANTS")
    trust_network: bool = setting(False, "open the control routes to other hosts without an admin key")
    allow_path: tuple[str, ...] = setting(
        (), "a folder from which clients may load checkpoints and LoRA adapters; it can be repeated", title="DIR"
    )
    trainer_vllm_version: str | None = setting(
        None,
        "the version of vLLM with which trainers pack the weights that they broadcast, such as 0.35",
        pattern=r"^\d{1,4}\.\d{1,4}(\..*)?$",
    )
    ray_address: str | None = setting(None, "join this Ray cluster instead of starting one", min_length=1)
    detach: bool = setting(False, "leave the fleet running on the joined cluster; if it is already running, update it")
    wait_for_nodes: bool = setting(False, "let replicas that do not fit wait for Ray's autoscaler to add nodes")
    state_dir: str | None = setting(
        None, "a folder on Ray's head node in which the fleet's state is saved", min_length=1
    )
    gateways: int = setting(1, "the number of gateway processes, which serve the HTTP traffic", ge=1, le=256)
    max_body_bytes: ByteSize = setting(ByteSize(32 << 20), "the maximum size of a request body", ge=1)
    gateway_memory_bytes: ByteSize = setting(
        ByteSize(2 << 30),
        "each gateway's memory limit for the request bodies, images and replies in flight",
        ge=1 << 20,
    )
    client_timeout: float = setting(
        60.0, "the seconds that a client may stay silent before its connection is closed", gt=0
    )
    response_store_bytes: ByteSize = setting(
        ByteSize(1 << 30), "the disk space for stored responses and sessions", ge=1 << 16
    )
    shutdown_timeout: float = setting(30.0, "the seconds that open requests get to finish at shutdown", ge=0)
    request_log: str | None = setting(None, "a file that gets one line of JSON per request; - is stdout", min_length=1)
    otlp_traces_endpoint: str | None = secret_setting(
        None, "the OpenTelemetry collector to send traces to, such as http://localhost:4318"
    )

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _check_collector_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^/\s]+\S*|grpcs?://[^/\s]+:\d+/?", url):
            raise ValueError("it must be an http:// or https:// URL, or grpc://HOST:PORT or grpcs://HOST:PORT")
        return url

    @field_validator("allow_path", mode="before")
    @classmethod
    def _parse_folders(cls, value: object) -> object:
        folders = [value] if isinstance(value, str) else value
        if isinstance(folders, list) and "" in folders:
            raise ValueError("it must name a folder")
        return folders


MODEL_FIELDS = {field.name: field for field in dataclasses.fields(ModelSettings)}
FLEET_FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.name != "models"}


def settings_from_environment() -> dict[str, str]:
    """Returns the secret settings that are set as SHOAL_* environment variables."""
    names = {key: f"SHOAL_{key.upper()}" for key in ("api_key", "admin_key", "tenants")}
    return {key: os.environ[name] for key, name in names.items() if name in os.environ}


def build_settings(file: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """Merges a config file with the flags, and validates the result. A mistake raises StartupError.

    A model's setting is taken from the flags, else from its entry under `models`, else from the file's top level.
    """
    file = _normalize_keys(file, [*FLEET_FIELDS, *MODEL_FIELDS, "models"])
    flags = dict(flags)
    models = _build_models(file, flags)
    _check_unique_names(models)
    fleet = {key: value for key, value in (file | flags).items() if key in FLEET_FIELDS}
    settings = _validate(Settings, fleet | {"models": models, "tenants": _parse_tenants(fleet.get("tenants", []))})
    _check_fleet_settings(settings)
    return settings


def _build_models(file: dict[str, Any], flags: dict[str, Any]) -> list[ModelSettings]:
    """Returns the settings of each model, and removes `models` from `file`."""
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
            merged = file | _normalize_keys(given, list(MODEL_FIELDS)) | flags
            models.append(build_model_settings({key: value for key, value in merged.items() if key in MODEL_FIELDS}))
    return models


def _check_unique_names(models: list[ModelSettings]) -> None:
    names = [model.name for model in models]
    if duplicates := {name for name in names if names.count(name) > 1}:
        raise StartupError(f"two models are named {min(duplicates)!r}; give each its own served-model-name")
    names += [module.partition("=")[0] for model in models for module in model.lora_modules]
    if duplicates := {name for name, count in Counter(names).items() if count > 1}:
        raise StartupError(f"the adapter {min(duplicates)!r} has the name of a model or of another adapter")


def _check_fleet_settings(settings: Settings) -> None:
    """Raises StartupError if settings that are valid one by one do not fit together."""
    keys = [tenant.key for tenant in settings.tenants]
    if len({*keys} - {settings.api_key, settings.admin_key}) < len(keys):
        raise StartupError("each tenant needs a key of its own, other than the api-key and the admin-key")
    bound = {binding.partition("=")[2] for model in settings.models for binding in model.lora_tenants}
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


@contextlib.contextmanager
def prefix_errors_with_model(name: str) -> Iterator[None]:
    """Puts a model's name before the errors that concern it, since a fleet may have several."""
    try:
        yield
    except ShoalError as error:
        raise StartupError(str(error) if str(error).startswith(f"{name}: ") else f"{name}: {error}") from None


def build_model_settings(values: Mapping[str, Any]) -> ModelSettings:
    """Returns one model's validated settings. A mistake raises StartupError."""
    if "model" not in values:
        raise StartupError("no model was given; name one, as in `shoal serve HuggingFaceTB/SmolLM2-135M-Instruct`")
    model = _validate(ModelSettings, _normalize_keys(values, list(MODEL_FIELDS)))
    for pool, limits in (("", model.replica_limits), ("prefill-", model.prefill_replica_limits)):
        if limits and limits[0] > limits[1]:
            raise StartupError(f"min-{pool}replicas ({limits[0]}) is above max-{pool}replicas ({limits[1]})")
    if not parse_store_urls(model.kv_store) and model.kv_store_write != "through":
        raise StartupError("kv-store-write needs a kv-store")
    draft_options = (model.num_speculative_tokens, model.speculative_length)
    default_draft_options = (EngineConfig.num_speculative_tokens, EngineConfig.speculative_length)
    if not model.speculative and draft_options != default_draft_options:
        raise StartupError("num-speculative-tokens and speculative-length need speculative")
    if model.speculative and 1 in (model.max_num_seqs, model.max_num_batched_tokens):
        raise StartupError("draft tokens count toward max-num-seqs and max-num-batched-tokens, so both must be above 1")
    if unknown := set(model.pinned_loras) - model.lora_sources.keys():
        raise StartupError(f"pinned-loras has {min(unknown)!r}, which is not among the lora-modules")
    if unknown := {binding.partition("=")[0] for binding in model.lora_tenants} - model.lora_sources.keys():
        raise StartupError(f"lora-tenants has {min(unknown)!r}, which is not among the lora-modules")
    return model


def _autoscaling_limits(minimum: int | None, maximum: int | None, size: int) -> tuple[int, int] | None:
    if minimum is None and maximum is None:
        return None
    minimum = 1 if minimum is None else minimum
    return minimum, maximum or max(minimum, size)


def _parse_tenants(entries: object) -> list[Tenant]:
    """Returns the tenants in a list, or in its JSON text. No error quotes a key."""
    try:
        entries = json.loads(entries) if isinstance(entries, str) else entries
    except json.JSONDecodeError as error:  # its message quotes none of the text, which holds keys
        after_comma = error.doc[: error.pos].rstrip().endswith(",") and error.doc.startswith(("]", "}"), error.pos)
        problem = "there is a trailing comma" if after_comma else error.msg.removesuffix(" at")
        where = f"line {error.lineno}, column {error.colno}"
        raise StartupError(f"`tenants` must be a list in JSON, and is malformed at {where}: {problem}") from None
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise StartupError("`tenants` must be a list of entries, each with a name and a key")
    tenants = []
    known = [field.name for field in dataclasses.fields(Tenant)]
    for number, entry in enumerate(entries, 1):
        values = {str(key).replace("-", "_"): value for key, value in entry.items() if value is not None}
        if not {"name", "key"} <= values.keys() <= set(known):
            raise StartupError(
                f"tenant {number} needs a name and a key, and may have weight, tokens-per-minute and priority"
            )
        try:
            tenants.append(_validate(Tenant, values))
        except StartupError as error:
            raise StartupError(f"tenant {number}: {error}") from None
    if len({tenant.name for tenant in tenants}) < len(tenants):
        raise StartupError("two tenants have the same name")
    return tenants


def _normalize_keys(values: Mapping[Any, Any], known: list[str]) -> dict[str, Any]:
    """Returns the values under their field names, whether written with hyphens or underscores. Null means unset."""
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


def _validate(kind: type[T], values: dict[str, Any]) -> T:
    """Builds a pydantic dataclass, and turns its first error into a StartupError that shows no secret."""
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        problem = first["msg"].removeprefix("Value error, ")
        if name.endswith("key"):
            raise StartupError(
                f"{name.replace('_', '-')} must be printable ASCII with no spaces, and not empty"
            ) from None
        value = first["input"]
        if name in _URL_FIELDS:
            value = redact_url(value) if isinstance(value, str) else "***"
        raise StartupError(f"{name.replace('_', '-')} cannot be {value!r}: {problem}") from None
