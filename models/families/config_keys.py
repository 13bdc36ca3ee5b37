"""Reading the keys of config.json that many families share."""

import math

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import SILU, GatedActivation
from shoal.models.spec import HFConfig

NO_ROPE = {"rope_type": "default", "rope_theta": 1.0, "partial_rotary_factor": 0}

_GELU_TANH = GatedActivation(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
_GATES = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": _GELU_TANH, "gelu_new": _GELU_TANH}


def read_positive_int(config: HFConfig, key: str, default: int | None = None) -> int:
    value = config.get(key) or default
    if type(value) is not int or value < 1:
        raise StartupError(f"config.json needs a positive whole number for {key}, not {config.get(key)!r}")
    return value


def read_positive_float(config: HFConfig, key: str) -> float:
    value = config.get(key, 1.0)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise StartupError(f"config.json needs a positive number for {key}, not {value!r}")
    return float(value)


def read_choice(config: HFConfig, key: str, *supported: str) -> str:
    """The first is the default."""
    if (value := config.get(key, supported[0])) not in supported:
        raise StartupError(f"the {key} {value!r} is not supported; these are: {', '.join(supported)}")
    return str(value)


def read_activation(config: HFConfig, key: str = "hidden_act") -> GatedActivation:
    return _GATES[read_choice(config, key, *_GATES)]


def read_rope(config: HFConfig) -> HFConfig:
    """transformers 4 wrote `rope_scaling` beside `rope_theta`; 5 writes both in `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    trained = config.get("original_max_position_embeddings") or config["max_position_embeddings"]
    return {
        "rope_type": given.get("type") or "default",
        "rope_theta": (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": trained,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
    } | {key: value for key, value in given.items() if value is not None}
