"""A trainer's adapter, as the safetensors file that the fleet takes."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import distributed as dist
from torch.distributed.tensor import DTensor

from shoal.client.http_client import FleetHttpClient, Json
from shoal.client.tensor_pieces import WRAPPER_PREFIX_PATTERN
from shoal.client.weight_pusher import TrainerRanks
from shoal.models.lora.peft import PEFT_CONFIG_FILE


def push_adapter(
    caller: FleetHttpClient, adapter: Any, config: Any, naming: Json, group: dist.ProcessGroup | None
) -> str:
    """Gives its id."""
    tensors, config = (adapter, config) if isinstance(adapter, Mapping) else _from_model(adapter, config)
    if config is None:
        raise ValueError("tensors need a config too: a LoraConfig, or the content of adapter_config.json")
    sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())
    whole = {
        WRAPPER_PREFIX_PATTERN.sub("", name): tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        for name, tensor in tensors.items()
    }

    def send() -> str:
        text = json.dumps(config.to_dict() if hasattr(config, "to_dict") else config, default=_plain)
        own = {
            name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in whole.items()
        }
        data = memoryview(safetensors.torch.save(own, {PEFT_CONFIG_FILE: text}))
        return str(caller.upload("/load_lora_adapter_from_tensors", data, **naming)["adapter_id"])

    return TrainerRanks(group or (dist.group.WORLD if sharded else None)).run_and_gather(send, only_leader=True)[0]


def _from_model(model: Any, config: Any) -> tuple[Mapping[str, torch.Tensor], Any]:
    """Its active adapter."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if not (owner := next((module for module in modules if getattr(module, "peft_config", None)), None)):
        raise TypeError(f"an adapter is a PEFT model, its tensors by name or a folder, not a {type(model).__name__}")
    active: Any = owner.active_adapters
    if len(names := active() if callable(active) else active) != 1:
        raise ValueError(f"the model must have one active adapter, not {len(names)}")
    tensors = {
        key: tensor
        for key, tensor in model.state_dict().items()
        if ".lora_" in key and key.removesuffix(".weight").endswith(f".{names[0]}")
    }
    configs: Any = owner.peft_config
    return tensors, config or configs[names[0]]


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
