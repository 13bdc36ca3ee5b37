"""From an adapter as PEFT saves it to the factors of `adapter_file`. What cannot be served exactly is refused."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import MAX_LORA_RANK, PAD_MULTIPLE
from shoal.models.config import ModelConfig
from shoal.models.loading.headers import MappedFiles, TensorHeader, as_floats, check_float_dtype
from shoal.models.loading.names import LM_HEAD_WEIGHT, list_weight_targets
from shoal.models.lora.patterns import BoundedRegexMatcher
from shoal.models.quantization.tensors import QuantizedHeader

PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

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


class _LoraFactorPair(NamedTuple):
    a: Floats  # [..., rank, inputs]
    b: Floats  # [..., outputs, rank]


def convert_adapter(
    config: dict[str, Any], tensors: dict[str, TensorHeader], card: ModelConfig, check_size: Callable[[int], None]
) -> dict[str, Floats]:
    """`check_size` may refuse a count of numbers, before memory is taken for them."""
    if card.spec.num_transformers_params:
        raise StartupError("adapters need a native model, and transformers runs this one")
    try:
        _check_variant(config)
        check_size(sum(math.prod(header.shape) for key, header in tensors.items() if ".lora_" in key))
        reader = _PeftAdapterReader(config, card)
        found = _pair_up(tensors, card)
        for module, pair in sorted(found.items()):
            reader.take(module, pair)
        reader.check_depth(list(found))
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"{PEFT_CONFIG_FILE} has a value of the wrong kind: {error}") from None
    check_size(reader.numbers())
    return reader.factors()


def _check_variant(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise StartupError(f"the adapter's peft_type is {kind!r}, and only LORA is supported")
    for key, value in config.items():
        if value and (key in _REFUSED or (re.search("^use_|_config$", key) and not _HARMLESS.fullmatch(key))):
            raise StartupError(
                f"{_REFUSED.get(key, 'this variant of LoRA')} is not supported ({key} in {PEFT_CONFIG_FILE})"
            )
    if config.get("bias") not in (None, "none"):
        raise StartupError(f"trained biases are not supported (bias in {PEFT_CONFIG_FILE})")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        raise StartupError(
            f"init_lora_weights {start!r} changed the base model too; save the adapter as plain LoRA, with "
            "path_initial_model_for_weight_conversion"
        )


def _pair_up(tensors: dict[str, TensorHeader], card: ModelConfig) -> dict[str, _LoraFactorPair]:
    files, halves = MappedFiles(), defaultdict[str, dict[str, Floats]](dict)
    for key, header in tensors.items():
        check_float_dtype(key, header.dtype, "the adapter")
        name = key.removeprefix("base_model.model.")
        if not (match := _FACTOR.fullmatch(name)):
            _check_unchanged(name, header, card)
        elif len(header.shape) != 2 or 0 in header.shape:
            raise StartupError(f"{key} has shape {list(header.shape)}, and a factor is a matrix")
        elif not np.isfinite(factor := as_floats(files.raw_bits(header), header.dtype)).all():
            raise StartupError(f"{key} holds NaN or infinity")
        elif halves[match[1]].setdefault(match[3], factor) is not factor:
            raise StartupError(f"{match[1]} has the factors of several adapters")
    if lone := [module for module, own in halves.items() if len(own) < 2]:
        raise StartupError(f"{lone[0]} has only one of lora_A and lora_B")
    if not halves:
        raise StartupError("the adapter has no LoRA tensors")
    return {module: _LoraFactorPair(own["A"], own["B"]) for module, own in halves.items()}


def _check_unchanged(name: str, header: TensorHeader, card: ModelConfig) -> None:
    """PEFT saves the model's own embedding and head beside an adapter that may have to do with them."""
    target = list_weight_targets(card).get(name.replace(".base_layer.", "."))
    if not target or target.parts[0] not in (card.spec.embedding_name, LM_HEAD_WEIGHT):
        raise StartupError(f"the adapter's tensor {name} is no factor of a plain LoRA")
    own, files = card.headers[target.parts[0]], MappedFiles()
    if header.shape != own.shape:
        raise StartupError(f"the adapter's {name} has shape {list(header.shape)}, and the model's {list(own.shape)}")
    if card.weights_hash or isinstance(
        own, QuantizedHeader
    ):  # a trainer may have moved the model's since, or they are rounded
        return
    for start in range(0, own.shape[0], _ROWS_AT_ONCE):
        theirs, ours = (as_floats(files.raw_bits(h)[start : start + _ROWS_AT_ONCE], h.dtype) for h in (header, own))
        if not np.allclose(theirs, ours, rtol=2**-7, atol=1e-7):  # either may have been rounded
            raise StartupError(
                f"the adapter's {name} differs from the model's, and a module that is trained whole is not supported; "
                "if it was not trained, save the adapter with save_embedding_layers=False"
            )


class _PeftAdapterReader:
    def __init__(self, config: dict[str, Any], card: ModelConfig) -> None:
        self._config, self._spec, self._targets = config, card.spec, list_weight_targets(card)
        self._patterns = BoundedRegexMatcher()
        self._pairs: dict[str, _LoraFactorPair] = {}
        self._singles = defaultdict[str, dict[int, _LoraFactorPair]](dict)  # experts that came one by one
        self._experts: dict[str, tuple[str, int | None]] = {}  # by module: the name here, and which expert if one
        if mixture := card.spec.moe:
            for layer in map(card.spec.layer_name, card.spec.moe_layers):
                for part in ("gate", "up", "down"):
                    name = f"{layer}.{getattr(mixture.names, part)}"
                    for expert in range(mixture.num_experts) if "{}" in name else [None]:
                        self._experts[name.format(expert)] = f"{layer}.experts.{part}", expert

    def take(self, module: str, pair: _LoraFactorPair) -> None:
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
        if self._spec.mla and module.endswith(".kv_b_proj"):
            raise StartupError(
                f"{module} cannot be adapted, since keys and values are never expanded from their latent"
            )
        if self._spec.pooler and not module.startswith(self._spec.layer_name(0).removesuffix("0")):
            raise StartupError(f"in a model that makes vectors, only the layers can be adapted, and not {module}")
        looks_up = target.parts[0] == self._spec.embedding_name and f"{module}.weight" != LM_HEAD_WEIGHT
        outputs, inputs = target.shape[::-1] if looks_up else target.shape
        if (len(pair.b), pair.a.shape[1], len(pair.a)) != (outputs, inputs, pair.b.shape[1]):
            raise _misfit(module, pair, f"{inputs} inputs and {outputs} outputs")
        parameters = self._config.get("target_parameters") or ()
        as_parameter = any(f".{module}.weight".endswith(f".{parameter}") for parameter in parameters)
        pair = self._scaled(f"{module}.weight" if as_parameter else module, pair)
        if expert is not None:
            self._singles[name][expert] = pair
        else:
            self._pairs[module if f"{module}.weight" == LM_HEAD_WEIGHT else target.parts[0].removesuffix(".weight")] = (
                pair
            )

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
                asked = wanted == "all-linear" or self._patterns.fullmatch(wanted, last)
            else:
                asked = any(f".{key}".endswith(f".{target}") for key in (last, *keys) for target in wanted)
            if asked and (keys or last in self._experts):
                raise StartupError(
                    f"the adapter is for {depth} layers, and the model has {layers}: it is for another model"
                )

    def numbers(self) -> int:
        """That `factors` will have."""

        def count(pair: _LoraFactorPair, rank: int) -> int:
            return (pair.a.size + pair.b.size) // int(pair.a.shape[-2]) * (rank + -rank % PAD_MULTIPLE)

        experts = self._spec.moe.num_experts if self._spec.moe else 0
        widest = (max(own.values(), key=lambda pair: len(pair.a)) for own in self._singles.values())
        stacks = sum(experts * count(pair, len(pair.a)) for pair in widest)
        return stacks + sum(count(pair, pair.a.shape[-2]) for pair in self._pairs.values())

    def factors(self) -> dict[str, Floats]:
        pairs = {name: _padded(pair, pair.a.shape[-2]) for name, pair in self._pairs.items()}
        for name, own in self._singles.items():
            assert self._spec.moe
            rank = max(len(pair.a) for pair in own.values())
            none = _LoraFactorPair(*map(np.zeros_like, next(iter(own.values()))))
            each = (_padded(own.get(expert, none), rank) for expert in range(self._spec.moe.num_experts))
            pairs[name] = _LoraFactorPair(*map(np.stack, zip(*each, strict=True)))
        return {f"{name}.{kind}": half for name, pair in pairs.items() for kind, half in zip("AB", pair, strict=True)}

    def _take_stack(self, module: str, pair: _LoraFactorPair) -> None:
        """A has each expert's rows together, and B their columns in turn. Which parameter it is for shows only in
        its shape."""
        layer = _LAYER.match(module)
        assert self._spec.moe and layer
        count, width, inner = self._spec.moe.num_experts, self._spec.hidden_size, self._spec.moe.intermediate_size
        misfit = _misfit(module, pair, f"{count} experts of {width} by {inner}")
        if len(pair.a) != pair.b.shape[1] or len(pair.a) % count:
            raise misfit
        a, b = pair.a.reshape(count, -1, pair.a.shape[1]), pair.b.reshape(len(pair.b), -1, count).transpose(2, 0, 1)
        kinds = {(width, 2 * inner): ("gate_up_proj", ["gate", "up"]), (inner, width): ("down_proj", ["down"])}
        readings = [(a, b), (b.transpose(0, 2, 1), a.transpose(0, 2, 1))]  # the second is PEFT's before 0.19
        if self._spec.moe.interleaved:
            readings = readings[:1]
        elif version := self._config.get("peft_version"):
            readings = [readings[[*map(int, re.findall(r"\d+", version))] < [0, 19]]]
        if not (fitting := [(a, b) for a, b in readings if (a.shape[2], b.shape[1]) in kinds]):
            raise misfit
        if len(fitting) > 1:
            raise StartupError(
                f"{PEFT_CONFIG_FILE} needs its peft_version: {module} fits both ways that PEFT has saved experts"
            )
        ((a, b),) = fitting
        parameter, parts = kinds[a.shape[2], b.shape[1]]
        a, b = self._scaled(f"{module}.{'weight' if module in self._experts else parameter}", _LoraFactorPair(a, b))
        ways = len(parts)
        halves = [b[:, nth::ways] for nth in range(ways)] if self._spec.moe.interleaved else np.split(b, ways, 1)
        for part, half in zip(parts, halves, strict=True):
            self._pairs[f"{self._spec.layer_name(int(layer[2]))}.experts.{part}"] = _LoraFactorPair(a, half)

    def _scaled(self, key: str, pair: _LoraFactorPair) -> _LoraFactorPair:
        rank, alpha = self._setting(key, "rank_pattern", "r"), self._setting(key, "alpha_pattern", "lora_alpha")
        if rank != (found := pair.a.shape[-2]):
            raise StartupError(f"{PEFT_CONFIG_FILE} gives {key} rank {rank:g}, and its tensors have rank {found}")
        if rank > MAX_LORA_RANK:
            raise StartupError(f"{key} has rank {found}, and the limit is {MAX_LORA_RANK}")
        return _LoraFactorPair(
            pair.a, pair.b * np.float32(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))
        )

    def _setting(self, key: str, patterns: str, usual: str) -> float:
        """The first pattern counts that matches the key's last names."""
        given = (self._config.get(patterns) or {}).items()
        matching = (value for pattern, value in given if self._patterns.fullmatch(rf"(.*\.)?({pattern})", key))
        value: Any = next(matching, self._config.get(usual))
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise StartupError(f"{PEFT_CONFIG_FILE} needs a number for {usual}, not {value!r}")
        return float(value)


def _misfit(module: str, pair: _LoraFactorPair, expected: str) -> StartupError:
    shapes = f"{list(pair.a.shape)} and {list(pair.b.shape)}"
    return StartupError(f"the adapter is for another model: {module} has factors {shapes}, and here it has {expected}")


def _padded(pair: _LoraFactorPair, rank: int) -> _LoraFactorPair:
    more, stacked = rank + -rank % PAD_MULTIPLE - pair.a.shape[-2], [(0, 0)] * (pair.a.ndim - 2)
    return _LoraFactorPair(np.pad(pair.a, [*stacked, (0, more), (0, 0)]), np.pad(pair.b, [*stacked, (0, 0), (0, more)]))
