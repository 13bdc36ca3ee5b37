"""What a model's replicas should be: the config, the changes made to it since, and the way back from the last."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from msgspec import Struct, field
from msgspec.structs import replace

from shoal.actors.controller.resources import Plan, Resources
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import RefusedError
from shoal.configs.settings import MODEL_FIELDS, ModelSettings, model_settings

# The gateways have read these, and requests in flight rely on them.
FIXED: tuple[str, ...] = ("model", "revision", "served_model_name", "chat_template", "max_model_len", "convert")
FIXED += ("tool_call_parser", "reasoning_parser", "logits_processors", "blend")
FIXED += ("allow_image_host", "max_image_bytes", "max_image_pixels", "max_image_tokens")
# A change to one of these takes new replicas.
ROLLED = (*(entry.name for entry in dataclasses.fields(EngineConfig)), "rank_timeout", "prefill_tensor_parallel_size")
# Each with the values that name none.
_NAMING_FILES = {"calibration": (), "sparse_calibration": (), "speculative": ("ngram", "mtp")}
# What start-up settles, where the settings leave it open.
_SETTLED = ("device", "max_model_len", "kv_cache_memory_bytes")
_SIZES = {False: "replicas", True: "prefill_replicas"}  # the setting of each pool

Values = dict[str, Any]


def tag(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def config_tag(models: Iterable[ModelSettings], wait_for_nodes: bool) -> str:
    """Returns a hash that changes with any setting of any model."""
    return tag([_values(model) for model in models], wait_for_nodes)


def without_credentials(text: str) -> str:
    """Returns a text with the user and the password taken out of each URL in it."""
    return re.sub(r"://[^/?#]*@", "://", text)


class Desire(Struct, frozen=True, dict=True):
    """Only values that differ from the defaults are kept, so that a later release's new settings fit in.

    Each field has the name that `fleet.json` gives it.
    """

    given: Values = field(name="given")  # by the config, as last applied
    wanted: Values = field(name="wanted")  # with the changes made through /admin
    size: int = field(name="size")
    settled: Values | None = field(default=None, name="settled")  # None until it is planned for this cluster
    needs: Resources | None = field(default=None, name="needs")  # of one rank
    fallback: "Desire | None" = field(default=None, name="fallback")  # what served before an unfinished change
    prefill_size: int = field(default=0, name="prefill_size")

    @classmethod
    def of(cls, model: ModelSettings) -> Self:
        return cls(_values(model), _values(model), model.first_size(False), prefill_size=model.first_size(True))

    @cached_property
    def settings(self) -> ModelSettings:
        return model_settings(self.wanted | (self.settled or {}))

    @cached_property
    def revision(self) -> str:
        return tag([(key, self.wanted[key]) for key in sorted(ROLLED) if key in self.wanted])

    @property
    def plan(self) -> Plan:
        assert self.needs
        settings = dataclasses.replace(self.settings, replicas=max(1, self.size), prefill_replicas=self.prefill_size)
        return settings, self.needs

    @property
    def source(self) -> tuple[str, str | None]:
        """The checkpoint and its revision, as the config names them."""
        return self.given["model"], self.given.get("revision")

    def without_passwords(self) -> "Desire":
        """Returns the form that may be saved. The next cluster has the stores' URLs from its config."""

        def public(values: Values) -> Values:
            urls = [without_credentials(url) for url in values.get("kv_store", ())]
            return values | {"kv_store": urls} if urls else values

        fallback = self.fallback.without_passwords() if self.fallback else None
        return replace(self, given=public(self.given), wanted=public(self.wanted), fallback=fallback)

    def size_of(self, prefills: bool) -> int:
        return self.prefill_size if prefills else self.size

    def resized(self, prefills: bool, size: int) -> Self:
        size = self.settings.within_limits(size, prefills)
        return replace(self, prefill_size=size) if prefills else replace(self, size=size)

    @property
    def on_host(self) -> bool:
        """Whether its ranks need no accelerator."""
        return set(self.plan[1]) == {"memory"}

    def to_plan(self) -> ModelSettings:
        """A size that was saved by an earlier cluster is no reason to refuse this one."""
        model, sizes = self.settings, {key: self.size_of(prefills) for prefills, key in _SIZES.items()}
        sizes = sizes if self.fallback else {key: min(size, getattr(model, key)) for key, size in sizes.items()}
        return dataclasses.replace(
            model, replicas=max(1, sizes["replicas"]), prefill_replicas=sizes["prefill_replicas"]
        )

    def planned(self, plan: Plan) -> Self:
        return replace(self, settled={key: getattr(plan[0], key) for key in _SETTLED}, needs=plan[1])

    def changed(self, values: Mapping[str, Any]) -> "Desire":
        """By /admin. A value of None is the default. The result may need planning."""
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        sizes = {prefills: values.pop(key, None) for prefills, key in _SIZES.items()}
        if values.keys() & {"lora_modules", "pinned_loras", "lora_tenants"}:
            raise RefusedError("adapters are loaded, pinned and bound to tenants by /v1/load_lora_adapter")
        if "kv_store" in values:
            raise RefusedError("kv-store names paths and hosts, so only the config can change it")
        for key, harmless in _NAMING_FILES.items():
            if values.get(key) not in (None, self.given.get(key), *harmless):
                raise RefusedError(f"{key} names files, so only the config can give it a new name")
        model = model_settings(self.wanted | values)
        for prefills, size in sizes.items():
            if size is not None and model.within_limits(size, prefills) != size:
                (fewest, most), key = model.limits(prefills) or (0, 0), _SIZES[prefills]
                raise RefusedError(f"{key} must lie between min_{key} ({fewest}) and max_{key} ({most})")
        return self._becomes(self.given, model)._sized(sizes)

    def configured(self, model: ModelSettings, running: bool) -> "Desire":
        """By a config. Each key that it has changed since the last one goes before what /admin did.

        For a new cluster, the caller has found that this is the same model, whatever it is now called."""
        old = self if running else replace(self.rolled_back(), settled=None, needs=None)
        given = _values(model)
        news = {key: given.get(key) for key in given.keys() | old.given.keys() if given.get(key) != old.given.get(key)}
        merged = model_settings(old.wanted | news)
        sizes = {
            prefills: getattr(merged, key) if key in news else old.size_of(prefills) for prefills, key in _SIZES.items()
        }
        return (old._becomes(given, merged) if running else Desire(given, _values(merged), 0))._sized(sizes)

    def rolled_back(self) -> "Desire":
        """The size, and all that takes no new replicas, stays."""
        if not (back := self.fallback):
            return self

        def mixed(new: Values, old: Values) -> Values:
            return {k: v for k, v in new.items() if k not in ROLLED} | {k: v for k, v in old.items() if k in ROLLED}

        given, wanted = mixed(self.given, back.given), mixed(self.wanted, back.wanted)
        return replace(back, given=given, wanted=wanted, size=self.size, prefill_size=self.prefill_size)

    def _sized(self, sizes: Mapping[bool, int | None]) -> "Desire":
        """By pool. None leaves it, as far as its limits allow."""
        for prefills, size in sizes.items():
            self = self.resized(prefills, self.size_of(prefills) if size is None else size)
        return self

    def _becomes(self, given: Values, model: ModelSettings) -> "Desire":
        wanted = _values(model)
        if fixed := [key for key in FIXED if wanted.get(key) != self.wanted.get(key)]:
            raise RefusedError(f"{fixed[0].replace('_', '-')} cannot change while the fleet runs; stop it first")
        new = replace(self, given=given, wanted=wanted)
        if new.revision == self.revision:
            return new
        if self.fallback and new.revision == self.fallback.revision:
            return replace(new, settled=self.fallback.settled, needs=self.fallback.needs, fallback=None)
        context = {"max_model_len": self.settings.max_model_len}
        return replace(new, settled=context, needs=None, fallback=self.fallback or self)


def _values(model: ModelSettings) -> Values:
    values = {key: value for key, entry in MODEL_FIELDS.items() if (value := getattr(model, key)) != entry.default}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}  # as JSON has it
