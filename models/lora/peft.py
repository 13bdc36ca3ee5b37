"""Converts an adapter as PEFT saves it to the factors of `lora/file.py`. What cannot be served exactly is refused.

An adapter for another model is recognized by its shapes and its depth.
"""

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
from shoal.models.loading.normalization import rename
from shoal.models.lora.patterns import BoundedRegexMatcher
from shoal.models.lora.saved_tables import find_trained_tables

PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."  # of every name in a PEFT model

Floats = NDArray[np.float32]

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "a bias on B",
    "trainable_token_indices": "training single tokens",
    "layer_replication": "repeating layers",
}
# Of the other keys that turn a variant on, these change nothing once it is trained.
_HARMLESS = re.compile("use_rslora|(eva|corda|astra|lora_ga|loftq|megatron|runtime|velora)_config")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.[^.]+)?(?:\.weight)?")  # in memory, with the adapter's name
_LAYER = re.compile(r"(\w+\.(?:\w+_model\.)?layers\.)(\d+)\.")
_WRAPPED = re.compile(r"(\.base_layer)+$")  # PEFT wraps a module once for each of its parameters


class _LoraFactorPair(NamedTuple):
    """The two factors of one weight's update, `b @ a`."""

    a: Floats  # [..., rank, inputs]
    b: Floats  # [..., outputs, rank]


def convert_adapter(
    config: dict[str, Any],
    tensors: dict[str, TensorHeader],
    model_config: ModelConfig,
    check_size: Callable[[int], None],
) -> dict[str, Floats]:
    """Returns an adapter's factors by their stored names. Raises StartupError if it does not fit the model.

    `check_size` is given a number of parameters before memory is taken for them, and may raise to refuse it.
    """
    if not model_config.spec.is_native:
        raise StartupError("adapters need a native model, and transformers runs this one")
    try:
        _check_variant(config)
        check_size(sum(math.prod(header.shape) for key, header in tensors.items() if ".lora_" in key))
        reader = _PeftAdapterReader(config, model_config)
        renames = model_config.spec.names.renames
        named = {rename(key.removeprefix(PEFT_PREFIX), renames): header for key, header in tensors.items()}
        for name, header in named.items():
            check_float_dtype(name, header.dtype, "the adapter")
        found = _pair_up({name: header for name, header in named.items() if _FACTOR.fullmatch(name)})
        for module, pair in sorted(found.items()):
            reader.add(module, pair)
        reader.check_depth(list(found))
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"{PEFT_CONFIG_FILE} has a value of the wrong kind: {error}") from None
    others = {name: header for name, header in named.items() if not _FACTOR.fullmatch(name)}
    tables = find_trained_tables(others, bool(config.get("modules_to_save")), model_config)
    check_size(reader.num_params() + sum(table.num_params for table in tables))
    factors = reader.factors()
    for table in tables:
        table.add_factors(factors)
    return factors


def _check_variant(config: dict[str, Any]) -> None:
    """Raises StartupError for any variant of LoRA that is not a plain low-rank update of the unchanged model."""
    kind = config.get("peft_type") or "LORA"
    if kind != "LORA":
        raise StartupError(f"the adapter's peft_type is {kind!r}, and only LORA is supported")
    for key, value in config.items():
        if value and (key in _UNSUPPORTED or (re.search("^use_|_config$", key) and not _HARMLESS.fullmatch(key))):
            raise StartupError(
                f"{_UNSUPPORTED.get(key, 'this variant of LoRA')} is not supported ({key} in {PEFT_CONFIG_FILE})"
            )
    if config.get("bias") not in (None, "none"):
        raise StartupError(f"trained biases are not supported (bias in {PEFT_CONFIG_FILE})")
    init_method = config.get("init_lora_weights")
    if str(init_method).lower().startswith(_CHANGING_THE_BASE):
        raise StartupError(
            f"init_lora_weights {init_method!r} changed the base model too; save the adapter as plain LoRA, with "
            "path_initial_model_for_weight_conversion"
        )


def _pair_up(factors: dict[str, TensorHeader]) -> dict[str, _LoraFactorPair]:
    """Reads the adapter's factors, and returns A and B for each module."""
    files = MappedFiles()
    halves = defaultdict[str, dict[str, Floats]](dict)
    for key, header in factors.items():
        match = _FACTOR.fullmatch(key)
        assert match
        if len(header.shape) != 2 or 0 in header.shape:
            raise StartupError(f"{key} has shape {list(header.shape)}, and a factor is a matrix")
        factor = as_floats(files.raw_bits(header), header.dtype)
        if not np.isfinite(factor).all():
            raise StartupError(f"{key} holds NaN or infinity")
        if halves[match[1]].setdefault(match[3], factor) is not factor:
            raise StartupError(f"{match[1]} has the factors of several adapters")
    unpaired = [module for module, pair in halves.items() if len(pair) < 2]
    if unpaired:
        raise StartupError(f"{unpaired[0]} has only one of lora_A and lora_B")
    if not halves:
        raise StartupError("the adapter has no LoRA tensors")
    return {module: _LoraFactorPair(pair["A"], pair["B"]) for module, pair in halves.items()}


class _PeftAdapterReader:
    """Collects an adapter's factors module by module, checks each against the model, and scales it."""

    def __init__(self, config: dict[str, Any], model_config: ModelConfig) -> None:
        self._config = config
        self._spec = model_config.spec
        self._targets = list_weight_targets(model_config)
        self._patterns = BoundedRegexMatcher()
        self._pairs: dict[str, _LoraFactorPair] = {}
        self._expert_pairs = defaultdict[str, dict[int, _LoraFactorPair]](dict)  # experts that came one by one
        # For each expert module: its stored name, and its expert unless it is a stack.
        self._expert_modules: dict[str, tuple[str, int | None]] = {}
        moe = model_config.spec.moe
        if moe:
            for layer in map(model_config.spec.layer_name, model_config.spec.moe_layers):
                for part, suffix in moe.names.by_part.items():
                    name = f"{layer}.{suffix}"
                    experts = range(moe.num_experts) if "{}" in name else [None]
                    for expert in experts:
                        self._expert_modules[name.format(expert)] = f"{layer}.experts.{part}", expert

    def add(self, module: str, pair: _LoraFactorPair) -> None:
        """Adds one module's factors. Raises StartupError if the model has no such weight, or it cannot be adapted."""
        owner = _WRAPPED.sub("", module)
        name, expert = self._expert_modules.get(module, (module, None))
        if f"{owner}.down_proj" in self._targets or (module in self._expert_modules and expert is None):
            self._add_stack(owner, pair)
            return
        target = self._targets.get(f"{module}.weight")
        if not target or len(target.shape) != 2:
            raise StartupError(f"the adapter's {module} matches no layer of this model")
        if self._spec.vision and target.parts[0].startswith(tuple(dict(self._spec.vision.modules))):
            raise StartupError(f"a vision tower cannot be adapted, and the adapter has {module}")
        if "hyper_connection" in module or ".ngram_embedding" in module:
            raise StartupError(f"a gated residual or an n-gram table cannot be adapted, and the adapter has {module}")
        if self._spec.mla and module.endswith(".kv_b_proj"):
            raise StartupError(
                f"{module} cannot be adapted, since keys and values are never expanded from their latent"
            )
        if self._spec.compressed_attention and module.endswith(".o_a_proj"):
            raise StartupError(f"{module} cannot be adapted, since it is a matrix for each group of heads")
        if self._spec.pooler and not module.startswith(self._spec.layer_name(0).removesuffix("0")):
            raise StartupError(f"in a model that makes vectors, only the layers can be adapted, and not {module}")
        is_embedding = target.parts[0] == self._spec.embedding_name and f"{module}.weight" != LM_HEAD_WEIGHT
        outputs, inputs = target.shape[::-1] if is_embedding else target.shape
        if (len(pair.b), pair.a.shape[1], len(pair.a)) != (outputs, inputs, pair.b.shape[1]):
            raise _shape_error(module, pair, f"{inputs} inputs and {outputs} outputs")
        parameters = self._config.get("target_parameters") or ()
        as_parameter = any(f".{module}.weight".endswith(f".{parameter}") for parameter in parameters)
        pair = self._scaled(f"{module}.weight" if as_parameter else module, pair)
        if expert is not None:
            self._expert_pairs[name][expert] = pair
        elif f"{module}.weight" == LM_HEAD_WEIGHT:  # which is adapted apart from the embedding, even if tied
            self._pairs[module] = pair
        else:  # a fused matrix that the checkpoint stores in equal parts gives each of them its rows of B
            for part, rows in zip(target.parts, np.split(pair.b, len(target.parts)), strict=True):
                self._pairs[part.removesuffix(".weight")] = pair._replace(b=rows)

    def check_depth(self, modules: list[str]) -> None:
        """Raises StartupError for an adapter of a model with the same sizes and fewer layers.

        It would pass every other check. It shows by a module in this model's last layer that its config targets.
        """
        config = self._config
        num_layers = len(self._spec.layers)
        wanted = config.get("target_modules") or config.get("target_parameters") or ()
        matches = {module: _LAYER.match(module) for module in modules}
        layer_indices = {module: int(match[2]) for module, match in matches.items() if match}
        depth = 1 + max(layer_indices.values(), default=num_layers)
        if depth >= num_layers or config.get("layers_to_transform") not in (None, []) or config.get("exclude_modules"):
            return
        for module in (module for module, layer_index in layer_indices.items() if layer_index == depth - 1):
            last = _LAYER.sub(rf"\g<1>{num_layers - 1}.", _WRAPPED.sub("", module))
            keys = {f"{last}.{end}" for end in ("weight", "gate_up_proj", "down_proj")} & self._targets.keys()
            if isinstance(wanted, str):
                is_targeted = wanted == "all-linear" or self._patterns.fullmatch(wanted, last)
            else:
                is_targeted = any(f".{key}".endswith(f".{target}") for key in (last, *keys) for target in wanted)
            if is_targeted and (keys or last in self._expert_modules):
                raise StartupError(
                    f"the adapter is for {depth} layers, and the model has {num_layers}: it is for another model"
                )

    def num_params(self) -> int:
        """Returns the number of parameters that `factors` will have."""

        def count(pair: _LoraFactorPair, rank: int) -> int:
            return (pair.a.size + pair.b.size) // int(pair.a.shape[-2]) * (rank + -rank % PAD_MULTIPLE)

        experts = self._spec.moe.num_experts if self._spec.moe else 0
        widest = (max(by_expert.values(), key=lambda pair: len(pair.a)) for by_expert in self._expert_pairs.values())
        stacks = sum(experts * count(pair, len(pair.a)) for pair in widest)
        return stacks + sum(count(pair, pair.a.shape[-2]) for pair in self._pairs.values())

    def factors(self) -> dict[str, Floats]:
        """Returns the factors by their stored names, with ranks padded, and zeros for the experts that have none."""
        pairs = {name: _padded(pair, pair.a.shape[-2]) for name, pair in self._pairs.items()}
        for name, by_expert in self._expert_pairs.items():
            assert self._spec.moe
            rank = max(len(pair.a) for pair in by_expert.values())
            zeros = _LoraFactorPair(*map(np.zeros_like, next(iter(by_expert.values()))))
            padded = (_padded(by_expert.get(expert, zeros), rank) for expert in range(self._spec.moe.num_experts))
            pairs[name] = _LoraFactorPair(*map(np.stack, zip(*padded, strict=True)))
        return {f"{name}.{kind}": half for name, pair in pairs.items() for kind, half in zip("AB", pair, strict=True)}

    def _add_stack(self, module: str, pair: _LoraFactorPair) -> None:
        """Adds the factors of a stack of experts.

        A has each expert's rows together, and B has their columns interleaved. Only their shapes show which parameter
        they are for.
        """
        layer = _LAYER.match(module)
        assert self._spec.moe and layer
        num_experts = self._spec.moe.num_experts
        hidden_size = self._spec.expert_width
        intermediate_size = self._spec.moe.intermediate_size
        shape_error = _shape_error(module, pair, f"{num_experts} experts of {hidden_size} by {intermediate_size}")
        if len(pair.a) != pair.b.shape[1] or len(pair.a) % num_experts:
            raise shape_error
        a = pair.a.reshape(num_experts, -1, pair.a.shape[1])
        b = pair.b.reshape(len(pair.b), -1, num_experts).transpose(2, 0, 1)
        kinds = {(intermediate_size, hidden_size): ("down_proj", ["down"])}
        if self._spec.moe.names.gate:
            kinds[hidden_size, 2 * intermediate_size] = ("gate_up_proj", ["gate", "up"])
        elif hidden_size != intermediate_size:
            kinds[hidden_size, intermediate_size] = ("up_proj", ["up"])
        else:
            raise StartupError(f"{module} cannot be adapted as a stack, since its two matrices have the same shape")
        readings = [(a, b), (b.transpose(0, 2, 1), a.transpose(0, 2, 1))]  # the second is PEFT's before 0.19
        if self._spec.moe.interleaved:
            readings = readings[:1]
        elif version := self._config.get("peft_version"):
            is_old = [int(number) for number in re.findall(r"\d+", version)] < [0, 19]
            readings = readings[1:] if is_old != self._spec.moe.transposed_in_memory else readings[:1]
        fitting = [(a, b) for a, b in readings if (a.shape[2], b.shape[1]) in kinds]
        if not fitting:
            raise shape_error
        if len(fitting) > 1:
            raise StartupError(
                f"{PEFT_CONFIG_FILE} needs its peft_version: {module} fits both ways that PEFT has saved experts"
            )
        ((a, b),) = fitting
        parameter, parts = kinds[a.shape[2], b.shape[1]]
        a, b = self._scaled(
            f"{module}.{'weight' if module in self._expert_modules else parameter}", _LoraFactorPair(a, b)
        )
        num_parts = len(parts)
        halves = (
            [b[:, index::num_parts] for index in range(num_parts)]
            if self._spec.moe.interleaved
            else np.split(b, num_parts, 1)
        )
        for part, half in zip(parts, halves, strict=True):
            self._pairs[f"{self._spec.layer_name(int(layer[2]))}.experts.{part}"] = _LoraFactorPair(a, half)

    def _scaled(self, key: str, pair: _LoraFactorPair) -> _LoraFactorPair:
        """Returns the pair with LoRA's scale folded into B, after checking its rank against the config."""
        rank = self._setting(key, "rank_pattern", "r")
        alpha = self._setting(key, "alpha_pattern", "lora_alpha")
        found = pair.a.shape[-2]
        if rank != found:
            raise StartupError(f"{PEFT_CONFIG_FILE} gives {key} rank {rank:g}, and its tensors have rank {found}")
        if rank > MAX_LORA_RANK:
            raise StartupError(f"{key} has rank {found}, and the limit is {MAX_LORA_RANK}")
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        return _LoraFactorPair(pair.a, pair.b * np.float32(alpha / divisor))

    def _setting(self, key: str, patterns: str, default_key: str) -> float:
        """Returns the value of the config's first pattern that matches the end of `key`, or else the default."""
        given = (self._config.get(patterns) or {}).items()
        matching = (value for pattern, value in given if self._patterns.fullmatch(rf"(.*\.)?({pattern})", key))
        value: Any = next(matching, self._config.get(default_key))
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise StartupError(f"{PEFT_CONFIG_FILE} needs a number for {default_key}, not {value!r}")
        return float(value)


def _shape_error(module: str, pair: _LoraFactorPair, expected: str) -> StartupError:
    shapes = f"{list(pair.a.shape)} and {list(pair.b.shape)}"
    return StartupError(f"the adapter is for another model: {module} has factors {shapes}, and here it has {expected}")


def _padded(pair: _LoraFactorPair, rank: int) -> _LoraFactorPair:
    """Returns the pair with zeros added, up to `rank` rounded up to `PAD_MULTIPLE`."""
    padding = rank + -rank % PAD_MULTIPLE - pair.a.shape[-2]
    stacked = [(0, 0)] * (pair.a.ndim - 2)
    return _LoraFactorPair(
        np.pad(pair.a, [*stacked, (0, padding), (0, 0)]), np.pad(pair.b, [*stacked, (0, 0), (0, padding)])
    )
