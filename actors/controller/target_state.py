"""A model's target state: its config, the changes made to it since, and how to undo an unfinished rollout."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from msgspec import Struct, field
from msgspec.structs import replace

from shoal.actors.controller.resources import RayResources, ResourcePlan
from shoal.configs.credentials import redact_url
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import RefusedError
from shoal.configs.settings import MODEL_FIELDS, ModelSettings, build_model_settings

# These cannot change while the fleet runs: the gateways have read them, and requests in flight rely on them.
IMMUTABLE_SETTINGS: tuple[str, ...] = (
    "model",
    "revision",
    "served_model_name",
    "chat_template",
    "max_model_len",
    "convert",
    "tool_call_parser",
    "reasoning_parser",
    "logits_processors",
    "blend",
    "allow_image_host",
    "max_image_bytes",
    "max_image_pixels",
    "max_image_tokens",
)
# A change to one of these takes new replicas.
ROLLOUT_SETTINGS = (
    *(entry.name for entry in dataclasses.fields(EngineConfig)),
    "rank_timeout",
    "prefill_tensor_parallel_size",
)
# The settings that name files, each with its built-in values, which name no file.
_FILE_SETTINGS = {"calibration": (), "sparse_calibration": (), "speculative": ("ngram", "mtp")}
# Resource planning chooses these where the settings leave them open.
_RESOLVED_SETTINGS = ("device", "max_model_len", "kv_cache_memory_bytes")
_POOL_SIZE_SETTINGS = {False: "replicas", True: "prefill_replicas"}  # by is_prefill

SettingValues = dict[str, Any]


def short_hash(*values: object) -> str:
    """Returns eight hex digits that stand for plain values. They are part of saved keys and application names."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def config_hash(models: Iterable[ModelSettings], wait_for_nodes: bool) -> str:
    """Returns a hash that changes with any setting of any model."""
    return short_hash([_non_default_values(model) for model in models], wait_for_nodes)


class TargetState(Struct, frozen=True, dict=True):
    """The settings and the number of replicas that one model should have.

    Only values that differ from the defaults are kept, so that a later release's new settings fit in. The `name` of
    each field is its key in `fleet.json`.
    """

    config_values: SettingValues = field(name="given")  # from the config that was applied last
    effective_values: SettingValues = field(name="wanted")  # with the changes made through /admin
    num_replicas: int = field(name="size")
    resolved_values: SettingValues | None = field(default=None, name="settled")  # chosen by resource planning
    rank_resources: RayResources | None = field(default=None, name="needs")  # None until planned for this cluster
    fallback: "TargetState | None" = field(default=None, name="fallback")  # the target before an unfinished rollout
    num_prefill_replicas: int = field(default=0, name="prefill_size")

    @classmethod
    def from_settings(cls, model: ModelSettings) -> Self:
        """Returns the target of a model that has no earlier state."""
        return cls(
            _non_default_values(model),
            _non_default_values(model),
            model.initial_replicas(False),
            num_prefill_replicas=model.initial_replicas(True),
        )

    @cached_property
    def settings(self) -> ModelSettings:
        """The settings with which replicas start."""
        return build_model_settings(self.effective_values | (self.resolved_values or {}))

    @cached_property
    def revision(self) -> str:
        """A hash of the settings that need a rollout. A replica with another revision is outdated."""
        return short_hash(
            [(key, self.effective_values[key]) for key in sorted(ROLLOUT_SETTINGS) if key in self.effective_values]
        )

    @property
    def resource_plan(self) -> ResourcePlan:
        """The settings at the current size, and one rank's resources. The target must have been planned."""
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
        """Returns the form that may be saved. The next cluster takes the stores' full URLs from its config."""

        def redacted(values: SettingValues) -> SettingValues:
            urls = [redact_url(url).replace("***@", "") for url in values.get("kv_store", ())]
            return values | {"kv_store": urls} if urls else values

        fallback = self.fallback.without_passwords() if self.fallback else None
        return replace(
            self,
            config_values=redacted(self.config_values),
            effective_values=redacted(self.effective_values),
            fallback=fallback,
        )

    def pool_size(self, is_prefill: bool) -> int:
        """Returns the wanted number of replicas in the prefill pool, or in the main one."""
        return self.num_prefill_replicas if is_prefill else self.num_replicas

    def with_pool_size(self, is_prefill: bool, size: int) -> Self:
        """Returns the target with one pool resized, within that pool's limits."""
        size = self.settings.clamp_replicas(size, is_prefill)
        return replace(self, num_prefill_replicas=size) if is_prefill else replace(self, num_replicas=size)

    @property
    def is_cpu_only(self) -> bool:
        """Whether its ranks need no accelerator."""
        return set(self.resource_plan[1]) == {"memory"}

    def settings_for_planning(self) -> ModelSettings:
        """Returns the settings that must fit the cluster.

        Outside a rollout, the sizes are at most the config's: a size saved by an earlier cluster must not refuse this
        one.
        """
        model = self.settings
        sizes = {key: self.pool_size(is_prefill) for is_prefill, key in _POOL_SIZE_SETTINGS.items()}
        if not self.fallback:
            sizes = {key: min(size, getattr(model, key)) for key, size in sizes.items()}
        return dataclasses.replace(
            model, replicas=max(1, sizes["replicas"]), prefill_replicas=sizes["prefill_replicas"]
        )

    def with_resource_plan(self, plan: ResourcePlan) -> Self:
        """Returns the target with the choices and the resources of a plan."""
        settings, rank_resources = plan
        resolved_values = {key: getattr(settings, key) for key in _RESOLVED_SETTINGS}
        return replace(self, resolved_values=resolved_values, rank_resources=rank_resources)

    def with_admin_changes(self, values: Mapping[str, Any]) -> "TargetState":
        """Returns the target after a change through /admin, where None means the default. It may need planning."""
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        sizes = {is_prefill: values.pop(key, None) for is_prefill, key in _POOL_SIZE_SETTINGS.items()}
        if values.keys() & {"lora_modules", "pinned_loras", "lora_tenants"}:
            raise RefusedError("adapters are loaded, pinned and bound to tenants by /v1/load_lora_adapter")
        if "kv_store" in values:
            raise RefusedError("kv-store names paths and hosts, so only the config can change it")
        for key, builtin_values in _FILE_SETTINGS.items():
            if values.get(key) not in (None, self.config_values.get(key), *builtin_values):
                raise RefusedError(f"{key} names files, so only the config can give it a new name")
        model = build_model_settings(self.effective_values | values)
        for is_prefill, size in sizes.items():
            if size is not None and model.clamp_replicas(size, is_prefill) != size:
                fewest, most = model.pool_limits(is_prefill) or (0, 0)
                key = _POOL_SIZE_SETTINGS[is_prefill]
                raise RefusedError(f"{key} must lie between min_{key} ({fewest}) and max_{key} ({most})")
        return self._with_settings(self.config_values, model)._with_pool_sizes(sizes)

    def with_config(self, model: ModelSettings, running: bool) -> "TargetState":
        """Returns the target under a new config. Each key that the config has changed overrides what /admin did.

        For a new cluster, the caller has found that this is the same model, whatever it is now called.
        """
        old = self if running else replace(self.rolled_back(), resolved_values=None, rank_resources=None)
        config_values = _non_default_values(model)
        changed = {
            key: config_values.get(key)
            for key in config_values.keys() | old.config_values.keys()
            if config_values.get(key) != old.config_values.get(key)
        }
        merged = build_model_settings(old.effective_values | changed)
        sizes = {
            is_prefill: getattr(merged, key) if key in changed else old.pool_size(is_prefill)
            for is_prefill, key in _POOL_SIZE_SETTINGS.items()
        }
        if running:
            target = old._with_settings(config_values, merged)
        else:
            target = TargetState(config_values, _non_default_values(merged), 0)
        return target._with_pool_sizes(sizes)

    def rolled_back(self) -> "TargetState":
        """Returns the target from before an unfinished rollout. The sizes, and settings that need no rollout, stay."""
        fallback = self.fallback
        if not fallback:
            return self

        def revert(new: SettingValues, old: SettingValues) -> SettingValues:
            kept = {key: value for key, value in new.items() if key not in ROLLOUT_SETTINGS}
            restored = {key: value for key, value in old.items() if key in ROLLOUT_SETTINGS}
            return kept | restored

        return replace(
            fallback,
            config_values=revert(self.config_values, fallback.config_values),
            effective_values=revert(self.effective_values, fallback.effective_values),
            num_replicas=self.num_replicas,
            num_prefill_replicas=self.num_prefill_replicas,
        )

    def _with_pool_sizes(self, sizes: Mapping[bool, int | None]) -> "TargetState":
        """Returns the target with sizes by is_prefill. None keeps a pool's size, as far as its limits allow."""
        target = self
        for is_prefill, size in sizes.items():
            target = target.with_pool_size(is_prefill, target.pool_size(is_prefill) if size is None else size)
        return target

    def _with_settings(self, config_values: SettingValues, model: ModelSettings) -> "TargetState":
        """Returns the target with new settings. If they need new replicas, it is unplanned and has a fallback."""
        effective_values = _non_default_values(model)
        immutable = [key for key in IMMUTABLE_SETTINGS if effective_values.get(key) != self.effective_values.get(key)]
        if immutable:
            raise RefusedError(f"{immutable[0].replace('_', '-')} cannot change while the fleet runs; stop it first")
        new = replace(self, config_values=config_values, effective_values=effective_values)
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


def _non_default_values(model: ModelSettings) -> SettingValues:
    """Returns the settings that differ from their defaults, with lists for tuples, as JSON has them."""
    values = {}
    for key, entry in MODEL_FIELDS.items():
        value = getattr(model, key)
        if value != entry.default:
            values[key] = list(value) if isinstance(value, tuple) else value
    return values
