"""Uploads a trainer's LoRA adapter, as the safetensors file that the fleet takes."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import distributed as dist
from torch.distributed.tensor import DTensor

from shoal.client.http_client import FleetHttpClient, Json
from shoal.client.weight_pusher import TrainerRanks
from shoal.models.loading.normalization import normalize_name
from shoal.models.lora.peft import PEFT_CONFIG_FILE


def push_adapter(
    http: FleetHttpClient, adapter: Any, config: Any, load_options: Json, group: dist.ProcessGroup | None
) -> str:
    """Uploads an adapter from a PEFT model or its tensors by name, and returns its id.

    Sharded tensors are gathered by all the trainer's processes, and only the leader uploads.
    """
    tensors = adapter
    if not isinstance(adapter, Mapping):
        tensors, config = _extract_active_adapter(adapter, config)
    if config is None:
        raise ValueError("tensors need a config too: a LoraConfig, or the content of adapter_config.json")
    sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())
    full_tensors = {
        normalize_name(name): tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        for name, tensor in tensors.items()
    }

    def send() -> str:
        config_json = json.dumps(config.to_dict() if hasattr(config, "to_dict") else config, default=_to_json_value)
        host_tensors = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in full_tensors.items()
        }
        data = memoryview(safetensors.torch.save(host_tensors, {PEFT_CONFIG_FILE: config_json}))
        return str(http.upload("/load_lora_adapter_from_tensors", data, **load_options)["adapter_id"])

    ranks = TrainerRanks(group or (dist.group.WORLD if sharded else None))
    return ranks.run_and_gather(send, only_leader=True)[0]


def _extract_active_adapter(model: Any, config: Any) -> tuple[Mapping[str, torch.Tensor], Any]:
    """Returns the tensors of a PEFT model's active adapter, and `config` or else that adapter's own."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    peft_model = next((module for module in modules if getattr(module, "peft_config", None)), None)
    if not peft_model:
        raise TypeError(f"an adapter is a PEFT model, its tensors by name or a folder, not a {type(model).__name__}")
    active: Any = peft_model.active_adapters
    names = active() if callable(active) else active
    if len(names) != 1:
        raise ValueError(f"the model must have one active adapter, not {len(names)}")
    tensors = {
        key: tensor
        for key, tensor in model.state_dict().items()
        if (".lora_" in key and key.removesuffix(".weight").endswith(f".{names[0]}"))
        or f".modules_to_save.{names[0]}." in key
    }
    configs: Any = peft_model.peft_config
    return tensors, config or configs[names[0]]


def _to_json_value(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
