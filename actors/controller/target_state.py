"""What a model's replicas should be: the config, the changes made to it since, and the way back from the last."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from msgspec import Struct, field
from msgspec.structs import replace

from shoal.actors.controller.resources import RayResources, ResourcePlan
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import RefusedError
from shoal.configs.settings import MODEL_FIELDS, ModelSettings, build_model_settings

# The gateways have read these, and requests in flight rely on them.
IMMUTABLE_SETTINGS: tuple[str, ...] = (
    "model",
    "revision",
    "served_model_name",
    "chat_template",
    "max_model_len",
    "convert",
)
IMMUTABLE_SETTINGS += ("tool_call_parser", "reasoning_parser", "logits_processors", "blend")
IMMUTABLE_SETTINGS += ("allow_image_host", "max_image_bytes", "max_image_pixels", "max_image_tokens")
# A change to one of these takes new replicas.
ROLLOUT_SETTINGS = (
    *(entry.name for entry in dataclasses.fields(EngineConfig)),
    "rank_timeout",
    "prefill_tensor_parallel_size",
)
# Each with the values that name none.
_NAMING_FILES = {"calibration": (), "sparse_calibration": (), "speculative": ("ngram", "mtp")}
# What start-up settles, where the settings leave it open.
_SETTLED = ("device", "max_model_len", "kv_cache_memory_bytes")
_SIZES = {False: "replicas", True: "prefill_replicas"}  # the setting of each pool

SettingValues = dict[str, Any]


def short_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def config_hash(models: Iterable[ModelSettings], wait_for_nodes: bool) -> str:
    """Returns a hash that changes with any setting of any model."""
    return short_hash([_values(model) for model in models], wait_for_nodes)


def redact_credentials(text: str) -> str:
    """Returns a text with the user and the password taken out of each URL in it."""
    return re.sub(r"://[^/?#]*@", "://", text)


class TargetState(Struct, frozen=True, dict=True):
    """Only values that differ from the defaults are kept, so that a later release's new settings fit in.

    Each field has the name that `fleet.json` gives it.
    """

    config_values: SettingValues = field(name="given")  # by the config, as last applied
    effective_values: SettingValues = field(name="wanted")  # with the changes made through /admin
    num_replicas: int = field(name="size")
    resolved_values: SettingValues | None = field(
        default=None, name="settled"
    )  # None until it is planned for this cluster
    rank_resources: RayResources | None = field(default=None, name="needs")  # of one rank
    fallback: "TargetState | None" = field(default=None, name="fallback")  # what served before an unfinished change
    num_prefill_replicas: int = field(default=0, name="prefill_size")

    @classmethod
    def from_settings(cls, model: ModelSettings) -> Self:
        return cls(
            _values(model),
            _values(model),
            model.initial_replicas(False),
            num_prefill_replicas=model.initial_replicas(True),
        )

    @cached_property
    def settings(self) -> ModelSettings:
        return build_model_settings(self.effective_values | (self.resolved_values or {}))

    @cached_property
    def revision(self) -> str:
        return short_hash(
            [(key, self.effective_values[key]) for key in sorted(ROLLOUT_SETTINGS) if key in self.effective_values]
        )

    @property
    def resource_plan(self) -> ResourcePlan:
        assert self.rank_resources
        settings = dataclasses.replace(
            self.settings, replicas=max(1, self.num_replicas), prefill_replicas=self.num_prefill_replicas
        )
        return settings, self.rank_resources

    @property
    def checkpoint_source(self) -> tuple[str, str | None]:
        """The checkpoint and its revision, as the config names them."""
        return self.config_values["model"], self.config_values.get("revision")

    def without_passwords(self) -> "TargetState":
        """Returns the form that may be saved. The next cluster has the stores' URLs from its config."""

        def public(values: SettingValues) -> SettingValues:
            urls = [redact_credentials(url) for url in values.get("kv_store", ())]
            return values | {"kv_store": urls} if urls else values

        fallback = self.fallback.without_passwords() if self.fallback else None
        return replace(
            self,
            config_values=public(self.config_values),
            effective_values=public(self.effective_values),
            fallback=fallback,
        )

    def pool_size(self, prefills: bool) -> int:
        return self.num_prefill_replicas if prefills else self.num_replicas

    def with_pool_size(self, prefills: bool, size: int) -> Self:
        size = self.settings.clamp_replicas(size, prefills)
        return replace(self, num_prefill_replicas=size) if prefills else replace(self, num_replicas=size)

    @property
    def is_cpu_only(self) -> bool:
        """Whether its ranks need no accelerator."""
        return set(self.resource_plan[1]) == {"memory"}

    def settings_for_planning(self) -> ModelSettings:
        """A size that was saved by an earlier cluster is no reason to refuse this one."""
        model, sizes = self.settings, {key: self.pool_size(prefills) for prefills, key in _SIZES.items()}
        sizes = sizes if self.fallback else {key: min(size, getattr(model, key)) for key, size in sizes.items()}
        return dataclasses.replace(
            model, replicas=max(1, sizes["replicas"]), prefill_replicas=sizes["prefill_replicas"]
        )

    def with_resource_plan(self, plan: ResourcePlan) -> Self:
        return replace(self, resolved_values={key: getattr(plan[0], key) for key in _SETTLED}, rank_resources=plan[1])

    def with_admin_changes(self, values: Mapping[str, Any]) -> "TargetState":
        """By /admin. A value of None is the default. The result may need planning."""
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        sizes = {prefills: values.pop(key, None) for prefills, key in _SIZES.items()}
        if values.keys() & {"lora_modules", "pinned_loras", "lora_tenants"}:
            raise RefusedError("adapters are loaded, pinned and bound to tenants by /v1/load_lora_adapter")
        if "kv_store" in values:
            raise RefusedError("kv-store names paths and hosts, so only the config can change it")
        for key, harmless in _NAMING_FILES.items():
            if values.get(key) not in (None, self.config_values.get(key), *harmless):
                raise RefusedError(f"{key} names files, so only the config can give it a new name")
        model = build_model_settings(self.effective_values | values)
        for prefills, size in sizes.items():
            if size is not None and model.clamp_replicas(size, prefills) != size:
                (fewest, most), key = model.pool_limits(prefills) or (0, 0), _SIZES[prefills]
                raise RefusedError(f"{key} must lie between min_{key} ({fewest}) and max_{key} ({most})")
        return self._becomes(self.config_values, model)._sized(sizes)

    def with_config(self, model: ModelSettings, running: bool) -> "TargetState":
        """By a config. Each key that it has changed since the last one goes before what /admin did.

        For a new cluster, the caller has found that this is the same model, whatever it is now called."""
        old = self if running else replace(self.rolled_back(), resolved_values=None, rank_resources=None)
        given = _values(model)
        news = {
            key: given.get(key)
            for key in given.keys() | old.config_values.keys()
            if given.get(key) != old.config_values.get(key)
        }
        merged = build_model_settings(old.effective_values | news)
        sizes = {
            prefills: getattr(merged, key) if key in news else old.pool_size(prefills)
            for prefills, key in _SIZES.items()
        }
        return (old._becomes(given, merged) if running else TargetState(given, _values(merged), 0))._sized(sizes)

    def rolled_back(self) -> "TargetState":
        """The size, and all that takes no new replicas, stays."""
        if not (back := self.fallback):
            return self

        def mixed(new: SettingValues, old: SettingValues) -> SettingValues:
            return {k: v for k, v in new.items() if k not in ROLLOUT_SETTINGS} | {
                k: v for k, v in old.items() if k in ROLLOUT_SETTINGS
            }

        given, wanted = (
            mixed(self.config_values, back.config_values),
            mixed(self.effective_values, back.effective_values),
        )
        return replace(
            back,
            config_values=given,
            effective_values=wanted,
            num_replicas=self.num_replicas,
            num_prefill_replicas=self.num_prefill_replicas,
        )

    def _sized(self, sizes: Mapping[bool, int | None]) -> "TargetState":
        """By pool. None leaves it, as far as its limits allow."""
        for prefills, size in sizes.items():
            self = self.with_pool_size(prefills, self.pool_size(prefills) if size is None else size)
        return self

    def _becomes(self, given: SettingValues, model: ModelSettings) -> "TargetState":
        wanted = _values(model)
        if fixed := [key for key in IMMUTABLE_SETTINGS if wanted.get(key) != self.effective_values.get(key)]:
            raise RefusedError(f"{fixed[0].replace('_', '-')} cannot change while the fleet runs; stop it first")
        new = replace(self, config_values=given, effective_values=wanted)
        if new.revision == self.revision:
            return new
        if self.fallback and new.revision == self.fallback.revision:
            return replace(
                new,
                resolved_values=self.fallback.resolved_values,
                rank_resources=self.fallback.rank_resources,
                fallback=None,
            )
        context = {"max_model_len": self.settings.max_model_len}
        return replace(new, resolved_values=context, rank_resources=None, fallback=self.fallback or self)


def _values(model: ModelSettings) -> SettingValues:
    values = {key: value for key, entry in MODEL_FIELDS.items() if (value := getattr(model, key)) != entry.default}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}  # as JSON has it
