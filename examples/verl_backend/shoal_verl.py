"""Registers Shoal as verl's rollout backend `shoal`. docs/colocation.md shows how to use it."""

import os
from typing import Any

import ray
import torch
from shoal_verl_server import NamedTensors, ShoalServer, push_weights
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutMode, RolloutReplica, RolloutReplicaRegistry, TokenOutput

import shoal

_HYBRID_SERVER = "shoal_server_hybrid"


class VerlServer(ShoalServer):
    """The server actor, whose replies have verl's type."""

    async def generate(self, *arguments: Any, **options: Any) -> TokenOutput:
        return TokenOutput(**await super().generate(*arguments, **options))


class ShoalReplica(RolloutReplica):
    """One of verl's rollout replicas.

    Those on the trainer's own GPUs share one fleet, which routes between them and takes each update once. Any other has
    a fleet of its own.
    """

    async def init_hybrid(self, worker_group: Any) -> None:
        self._all_workers = worker_group.workers
        await super().init_hybrid(worker_group)

    async def launch_servers(self) -> None:
        _refuse_unsupported(self.config, self.model_config)
        if self.rollout_mode == RolloutMode.HYBRID:
            name = _HYBRID_SERVER
            workers = self._all_workers
        else:
            role = "reward_" if self.is_reward_model else "teacher_" if self.is_teacher_model else ""
            name = f"shoal_server_{role}{self.replica_rank}{self.name_suffix}"
            workers = self.workers
        config = self.config
        node_id = await workers[0].__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        server_class = ray.remote(VerlServer).options(
            name=name,
            get_if_exists=True,
            num_cpus=0,
            label_selector={"ray.io/node-id": node_id},
            max_concurrency=1 << 20,
        )
        server = server_class.remote(
            _fleet_settings(config, self.model_config),
            config.response_length,
            {"repetition_penalty": config.repetition_penalty, "ignore_eos": config.ignore_eos},
            sleeps=config.free_cache_engine and self.rollout_mode != RolloutMode.STANDALONE,
        )
        url = await server.start.remote(workers)
        self.servers = [server]
        self._server_handle = server
        self._server_address = url.removeprefix("http://")

    async def clear_kv_cache(self) -> None:
        """Does nothing: a weight update has emptied the prefix cache, whose keys also cover the weights."""

    async def start_profile(self, **_: Any) -> None:
        """Does nothing: verl calls this whenever it profiles the trainer, and Shoal has a profiler of its own."""

    async def stop_profile(self) -> None:
        """Does nothing, as `start_profile` does."""


class ShoalRollout(base.BaseRollout):
    """Runs in each of verl's workers. The first of a fleet's workers wakes it and sends it the weights."""

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        self.replica_rank = replica_rank
        self.is_leader_rank = int(os.environ["RANK"]) == 0
        self._server_name = _HYBRID_SERVER if replica_rank == -1 else f"shoal_server_{replica_rank}"
        self._client: shoal.AsyncClient | None = None

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await ray.get_actor(self._server_name).wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await ray.get_actor(self._server_name).sleep.remote()

    async def update_weights(
        self, weights: NamedTensors, wire_format: str = "named_tensors", global_steps: int | None = None, **_: Any
    ) -> None:
        if wire_format != "named_tensors":
            raise NotImplementedError(f"Shoal takes whole tensors, and the checkpoint engine sends {wire_format}")
        if self.is_leader_rank and not self._client:  # the server starts after the workers
            self._client = shoal.AsyncClient(**await ray.get_actor(self._server_name).client_options.remote())
        transport = _overrides(self.config).get("transport", "cuda_ipc" if torch.cuda.is_available() else "auto")
        await push_weights(self._client, weights, global_steps, transport)


def _overrides(config: Any) -> dict[str, Any]:
    return dict(config.engine_kwargs.get("shoal") or {})


def _fleet_settings(config: Any, model_config: Any) -> dict[str, Any]:
    """Returns the arguments of `shoal.colocate` for verl's configs."""
    overrides = _overrides(config)
    overrides.pop("transport", None)
    settings = {
        "model": omega_conf_to_dataclass(model_config).local_path,
        "device": "cuda",
        "dtype": config.dtype,
        "max_model_len": config.max_model_len or config.prompt_length + config.response_length,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": config.max_num_batched_tokens,
        "enforce_eager": config.enforce_eager,
        "tensor_parallel_size": config.tensor_model_parallel_size,
        "pipeline_parallel_size": config.pipeline_model_parallel_size,
        "data_parallel_size": config.data_parallel_size,
        "enable_expert_parallel": config.expert_parallel_size > 1,
    } | overrides
    if settings["device"] == "cuda":
        settings.setdefault("gpu_memory_utilization", config.gpu_memory_utilization)
    return settings


def _refuse_unsupported(config: Any, model_config: Any) -> None:
    """Raises NotImplementedError for an option that would change what verl learns from, and that is not passed on."""
    lora = model_config.get("lora") or {}
    has_lora = model_config.get("lora_rank") or lora.get("rank")
    unsupported = {
        "a LoRA adapter without model.lora.merge=True": has_lora and not lora.get("merge"),
        "enable_rollout_routing_replay": config.enable_rollout_routing_replay,
        "quantization": config.quantization.enabled,
        "topk_log_probs": config.topk_log_probs,
        "full_determinism": config.full_determinism,
        f"logprobs_mode={config.logprobs_mode}": config.logprobs_mode != "processed_logprobs",
    }
    if refused := [option for option, is_set in unsupported.items() if is_set]:
        raise NotImplementedError(f"the rollout backend `shoal` does not support {refused[0]}")


RolloutReplicaRegistry.register("shoal", lambda: ShoalReplica)
base._ROLLOUT_REGISTRY["shoal", "async"] = f"{__name__}.ShoalRollout"  # verl has no function that adds to this one
