"""From an adapter as PEFT saves it to the factors of `adapter_file`. What cannot be served exactly is refused."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.kernels.shapes import GRAIN, MAX_RANK
from shoal.models.card import ModelCard
from shoal.models.headers import Header, Mapped, as_floats, check_type
from shoal.models.names import HEAD, list_targets
from shoal.models.patterns import Patterns
from shoal.models.quantized.packed import Packed

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

Floats = NDArray[np.float32]

_REFUSED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "a bias on B",
    "modules_to_save": "a module that is trained whole",
    "trainable_token_indices": "training single tokens",
    "layer_replication": "repeating layers",
}
# Of the other keys that turn a variant on, these change nothing once it is trained.
_HARMLESS = re.compile("use_rslora|(eva|corda|astra|lora_ga|loftq|megatron|runtime|velora)_config")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.[^.]+)?(?:\.weight)?")  # in memory it has its adapter's name
_LAYER = re.compile(r"(\w+\.(?:\w+_model\.)?layers\.)(\d+)\.")
_WRAPPED = re.compile(r"(\.base_layer)+$")  # PEFT wraps a module once for each of its parameters
_ROWS_AT_ONCE = 4096


class _Pair(NamedTuple):
    a: Floats  # [..., rank, inputs]
    b: Floats  # [..., outputs, rank]


def convert_adapter(
    config: dict[str, Any], tensors: dict[str, Header], card: ModelCard, check_size: Callable[[int], None]
) -> dict[str, Floats]:
    """`check_size` may refuse a count of numbers, before memory is taken for them."""
    if card.spec.hosted:
        raise StartupError("adapters need a native model, and transformers runs this one")
    try:
        _check_variant(config)
        check_size(sum(math.prod(header.shape) for key, header in tensors.items() if ".lora_" in key))
        reader = _Reader(config, card)
        found = _pair_up(tensors, card)
        for module, pair in sorted(found.items()):
            reader.take(module, pair)
        reader.check_depth(list(found))
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"{CONFIG} has a value of the wrong kind: {error}") from None
    check_size(reader.numbers())
    return reader.factors()


def _check_variant(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise StartupError(f"the adapter's peft_type is {kind!r}, and only LORA is supported")
    for key, value in config.items():
        if value and (key in _REFUSED or (re.search("^use_|_config$", key) and not _HARMLESS.fullmatch(key))):
            raise StartupError(f"{_REFUSED.get(key, 'this variant of LoRA')} is not supported ({key} in {CONFIG})")
    if config.get("bias") not in (None, "none"):
        raise StartupError(f"trained biases are not supported (bias in {CONFIG})")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        raise StartupError(
            f"init_lora_weights {start!r} changed the base model too; save the adapter as plain LoRA, with "
            "path_initial_model_for_weight_conversion"
        )


def _pair_up(tensors: dict[str, Header], card: ModelCard) -> dict[str, _Pair]:
    files, halves = Mapped(), defaultdict[str, dict[str, Floats]](dict)
    for key, header in tensors.items():
        check_type(key, header.dtype, "the adapter")
        name = key.removeprefix("base_model.model.")
        if not (match := _FACTOR.fullmatch(name)):
            _check_unchanged(name, header, card)
        elif len(header.shape) != 2 or 0 in header.shape:
            raise StartupError(f"{key} has shape {list(header.shape)}, and a factor is a matrix")
        elif not np.isfinite(factor := as_floats(files.bits(header), header.dtype)).all():
            raise StartupError(f"{key} holds NaN or infinity")
        elif halves[match[1]].setdefault(match[3], factor) is not factor:
            raise StartupError(f"{match[1]} has the factors of several adapters")
    if lone := [module for module, own in halves.items() if len(own) < 2]:
        raise StartupError(f"{lone[0]} has only one of lora_A and lora_B")
    if not halves:
        raise StartupError("the adapter has no LoRA tensors")
    return {module: _Pair(own["A"], own["B"]) for module, own in halves.items()}


def _check_unchanged(name: str, header: Header, card: ModelCard) -> None:
    """PEFT saves the model's own embedding and head beside an adapter that may have to do with them."""
    target = list_targets(card).get(name.replace(".base_layer.", "."))
    if not target or target.parts[0] not in (card.spec.embedding, HEAD):
        raise StartupError(f"the adapter's tensor {name} is no factor of a plain LoRA")
    own, files = card.headers[target.parts[0]], Mapped()
    if header.shape != own.shape:
        raise StartupError(f"the adapter's {name} has shape {list(header.shape)}, and the model's {list(own.shape)}")
    if card.content or isinstance(own, Packed):  # a trainer may have moved the model's since, or they are rounded
        return
    for start in range(0, own.shape[0], _ROWS_AT_ONCE):
        theirs, ours = (as_floats(files.bits(h)[start : start + _ROWS_AT_ONCE], h.dtype) for h in (header, own))
        if not np.allclose(theirs, ours, rtol=2**-7, atol=1e-7):  # either may have been rounded
            raise StartupError(
                f"the adapter's {name} differs from the model's, and a module that is trained whole is not supported; "
                "if it was not trained, save the adapter with save_embedding_layers=False"
            )


class _Reader:
    def __init__(self, config: dict[str, Any], card: ModelCard) -> None:
        self._config, self._spec, self._targets = config, card.spec, list_targets(card)
        self._patterns = Patterns()
        self._pairs: dict[str, _Pair] = {}
        self._singles = defaultdict[str, dict[int, _Pair]](dict)  # experts that came one by one
        self._experts: dict[str, tuple[str, int | None]] = {}  # by module: the name here, and which expert if one
        if mixture := card.spec.mixture:
            for layer in map(card.spec.layer_name, card.spec.sparse_layers):
                for part in ("gate", "up", "down"):
                    name = f"{layer}.{getattr(mixture.names, part)}"
                    for expert in range(mixture.experts) if "{}" in name else [None]:
                        self._experts[name.format(expert)] = f"{layer}.experts.{part}", expert

    def take(self, module: str, pair: _Pair) -> None:
        owner = _WRAPPED.sub("", module)
        name, expert = self._experts.get(module, (module, None))
        if f"{owner}.gate_up_proj" in self._targets or (module in self._experts and expert is None):
            self._take_stack(owner, pair)
            return
        target = self._targets.get(f"{module}.weight")
        if not target or len(target.shape) != 2:
            raise StartupError(f"the adapter's {module} matches no layer of this model")
        if self._spec.vision and target.parts[0].startswith(tuple(dict(self._spec.vision.modules))):
            raise StartupError(f"a vision tower cannot be adapted, and the adapter has {module}")
        if self._spec.latent and module.endswith(".kv_b_proj"):
            raise StartupError(
                f"{module} cannot be adapted, since keys and values are never expanded from their latent"
            )
        if self._spec.pooler and not module.startswith(self._spec.layer_name(0).removesuffix("0")):
            raise StartupError(f"in a model that makes vectors, only the layers can be adapted, and not {module}")
        looks_up = target.parts[0] == self._spec.embedding and f"{module}.weight" != HEAD
        outputs, inputs = target.shape[::-1] if looks_up else target.shape
        if (len(pair.b), pair.a.shape[1], len(pair.a)) != (outputs, inputs, pair.b.shape[1]):
            raise _misfit(module, pair, f"{inputs} inputs and {outputs} outputs")
        parameters = self._config.get("target_parameters") or ()
        as_parameter = any(f".{module}.weight".endswith(f".{parameter}") for parameter in parameters)
        pair = self._scaled(f"{module}.weight" if as_parameter else module, pair)
        if expert is not None:
            self._singles[name][expert] = pair
        else:
            self._pairs[module if f"{module}.weight" == HEAD else target.parts[0].removesuffix(".weight")] = pair

    def check_depth(self, modules: list[str]) -> None:
        """One for a model with the same widths and fewer layers would pass every other check. It shows by a module
        in our last layer that its config asks for."""
        config, layers = self._config, len(self._spec.layers)
        wanted = config.get("target_modules") or config.get("target_parameters") or ()
        places = {module: int(match[2]) for module in modules if (match := _LAYER.match(module))}
        depth = 1 + max(places.values(), default=layers)
        if depth >= layers or config.get("layers_to_transform") not in (None, []) or config.get("exclude_modules"):
            return
        for module in (module for module, place in places.items() if place == depth - 1):
            last = _LAYER.sub(rf"\g<1>{layers - 1}.", _WRAPPED.sub("", module))
            keys = {f"{last}.{end}" for end in ("weight", "gate_up_proj", "down_proj")} & self._targets.keys()
            if isinstance(wanted, str):
                asked = wanted == "all-linear" or self._patterns.match(wanted, last)
            else:
                asked = any(f".{key}".endswith(f".{target}") for key in (last, *keys) for target in wanted)
            if asked and (keys or last in self._experts):
                raise StartupError(
                    f"the adapter is for {depth} layers, and the model has {layers}: it is for another model"
                )

    def numbers(self) -> int:
        """That `factors` will have."""

        def count(pair: _Pair, rank: int) -> int:
            return (pair.a.size + pair.b.size) // int(pair.a.shape[-2]) * (rank + -rank % GRAIN)

        experts = self._spec.mixture.experts if self._spec.mixture else 0
        widest = (max(own.values(), key=lambda pair: len(pair.a)) for own in self._singles.values())
        stacks = sum(experts * count(pair, len(pair.a)) for pair in widest)
        return stacks + sum(count(pair, pair.a.shape[-2]) for pair in self._pairs.values())

    def factors(self) -> dict[str, Floats]:
        pairs = {name: _padded(pair, pair.a.shape[-2]) for name, pair in self._pairs.items()}
        for name, own in self._singles.items():
            assert self._spec.mixture
            rank = max(len(pair.a) for pair in own.values())
            none = _Pair(*map(np.zeros_like, next(iter(own.values()))))
            each = (_padded(own.get(expert, none), rank) for expert in range(self._spec.mixture.experts))
            pairs[name] = _Pair(*map(np.stack, zip(*each, strict=True)))
        return {f"{name}.{kind}": half for name, pair in pairs.items() for kind, half in zip("AB", pair, strict=True)}

    def _take_stack(self, module: str, pair: _Pair) -> None:
        """A has each expert's rows together, and B their columns in turn. Which parameter it is for shows only in
        its shape."""
        layer = _LAYER.match(module)
        assert self._spec.mixture and layer
        count, width, inner = self._spec.mixture.experts, self._spec.width, self._spec.mixture.inner
        misfit = _misfit(module, pair, f"{count} experts of {width} by {inner}")
        if len(pair.a) != pair.b.shape[1] or len(pair.a) % count:
            raise misfit
        a, b = pair.a.reshape(count, -1, pair.a.shape[1]), pair.b.reshape(len(pair.b), -1, count).transpose(2, 0, 1)
        kinds = {(width, 2 * inner): ("gate_up_proj", ["gate", "up"]), (inner, width): ("down_proj", ["down"])}
        readings = [(a, b), (b.transpose(0, 2, 1), a.transpose(0, 2, 1))]  # the second is PEFT's before 0.19
        if self._spec.mixture.woven:
            readings = readings[:1]
        elif version := self._config.get("peft_version"):
            readings = [readings[[*map(int, re.findall(r"\d+", version))] < [0, 19]]]
        if not (fitting := [(a, b) for a, b in readings if (a.shape[2], b.shape[1]) in kinds]):
            raise misfit
        if len(fitting) > 1:
            raise StartupError(f"{CONFIG} needs its peft_version: {module} fits both ways that PEFT has saved experts")
        ((a, b),) = fitting
        parameter, parts = kinds[a.shape[2], b.shape[1]]
        a, b = self._scaled(f"{module}.{'weight' if module in self._experts else parameter}", _Pair(a, b))
        ways = len(parts)
        halves = [b[:, nth::ways] for nth in range(ways)] if self._spec.mixture.woven else np.split(b, ways, 1)
        for part, half in zip(parts, halves, strict=True):
            self._pairs[f"{self._spec.layer_name(int(layer[2]))}.experts.{part}"] = _Pair(a, half)

    def _scaled(self, key: str, pair: _Pair) -> _Pair:
        rank, alpha = self._setting(key, "rank_pattern", "r"), self._setting(key, "alpha_pattern", "lora_alpha")
        if rank != (found := pair.a.shape[-2]):
            raise StartupError(f"{CONFIG} gives {key} rank {rank:g}, and its tensors have rank {found}")
        if rank > MAX_RANK:
            raise StartupError(f"{key} has rank {found}, and the limit is {MAX_RANK}")
        return _Pair(pair.a, pair.b * np.float32(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)))

    def _setting(self, key: str, patterns: str, usual: str) -> float:
        """The first pattern counts that matches the key's last names."""
        given = (self._config.get(patterns) or {}).items()
        matching = (value for pattern, value in given if self._patterns.match(rf"(.*\.)?({pattern})", key))
        value: Any = next(matching, self._config.get(usual))
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise StartupError(f"{CONFIG} needs a number for {usual}, not {value!r}")
        return float(value)


def _misfit(module: str, pair: _Pair, expected: str) -> StartupError:
    shapes = f"{list(pair.a.shape)} and {list(pair.b.shape)}"
    return StartupError(f"the adapter is for another model: {module} has factors {shapes}, and here it has {expected}")


def _padded(pair: _Pair, rank: int) -> _Pair:
    more, stacked = rank + -rank % GRAIN - pair.a.shape[-2], [(0, 0)] * (pair.a.ndim - 2)
    return _Pair(np.pad(pair.a, [*stacked, (0, more), (0, 0)]), np.pad(pair.b, [*stacked, (0, 0), (0, more)]))
