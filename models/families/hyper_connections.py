"""Reads the config keys of hyper-connections, which DeepSeek-V4 and `glm5_next` share."""

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import MAX_RESIDUAL_STREAMS
from shoal.models.spec import HFConfig, HyperConnectionSpec


def read_hyper_connections(config: HFConfig, has_learned_head: bool) -> HyperConnectionSpec:
    """Returns a model's hyper-connections. Raises StartupError for more streams than the kernels take."""
    num_streams = config.get("hc_mult", 4)
    if not 1 <= num_streams <= MAX_RESIDUAL_STREAMS:
        raise StartupError(f"hc_mult must be from 1 to {MAX_RESIDUAL_STREAMS}, not {num_streams}")
    sinkhorn_iters = max(1, config.get("hc_sinkhorn_iters", 20))  # transformers always runs the first
    return HyperConnectionSpec(num_streams, sinkhorn_iters, config.get("hc_eps", 1e-6), has_learned_head)
