"""Reads and checks the keys of config.json that many families share."""

import math

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import SILU, GatedActivation
from shoal.models.spec import HFConfig

NO_ROPE = {"rope_type": "default", "rope_theta": 1.0, "partial_rotary_factor": 0}

_GELU_TANH = GatedActivation(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": _GELU_TANH, "gelu_new": _GELU_TANH}


def read_positive_int(config: HFConfig, key: str, default: int | None = None) -> int:
    """Returns the key's value, or `default` if it is absent, null or 0. Raises StartupError unless that is positive."""
    value = config.get(key) or default
    if type(value) is not int or value < 1:
        raise StartupError(f"config.json needs a positive whole number for {key}, not {config.get(key)!r}")
    return value


def read_positive_float(config: HFConfig, key: str) -> float:
    """Returns the key's value, or 1 if it is absent. Raises StartupError unless that is positive and finite."""
    value = config.get(key, 1.0)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise StartupError(f"config.json needs a positive number for {key}, not {value!r}")
    return float(value)


def read_choice(config: HFConfig, key: str, *supported: str) -> str:
    """Returns the key's value, which must be one of `supported`. The first of them is the default."""
    return check_choice(key, config.get(key, supported[0]), *supported)


def check_choice(name: str, value: object, *supported: str) -> str:
    """Returns `value`. Raises StartupError, which calls it `name`, unless it is one of `supported`."""
    if value not in supported:
        raise StartupError(f"the {name} {value!r} is not supported; these are: {', '.join(supported)}")
    return str(value)


def read_activation(config: HFConfig, key: str = "hidden_act") -> GatedActivation:
    """Returns the activation of a gated MLP that the key names."""
    return _ACTIVATIONS[read_choice(config, key, *_ACTIVATIONS)]


def read_rope(config: HFConfig) -> HFConfig:
    """Returns the RoPE settings as one flat dictionary.

    transformers 4 wrote `rope_scaling` beside `rope_theta`, and transformers 5 writes both in `rope_parameters`.
    """
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    trained = config.get("original_max_position_embeddings") or config["max_position_embeddings"]
    return {
        "rope_type": given.get("type") or "default",
        "rope_theta": (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": trained,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
    } | {key: value for key, value in given.items() if value is not None}
