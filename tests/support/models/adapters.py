"""Adapters that PEFT makes, and ways to put them in an engine with no fleet around it."""

import copy
import functools
import warnings

import peft
import torch

from shoal.actors.lora.sources import read_lora_source
from shoal.configs.engine import EngineConfig
from shoal.models.config import read_model_config
from shoal.models.lora.file import adapter_file_name, num_adapter_params, write_adapter
from shoal.models.lora.peft import convert_adapter
from tests.support.harness.rank_processes import RankProcesses, put_adapters

ATTENTION_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP_MODULES = ["gate_proj", "up_proj", "down_proj"]
EMBEDDING_MODULES = ["embed_tokens", "lm_head"]


def make_peft_model(model, folder=None, seed=0, spread=0.1, **config):
    """A copy of the model with a random adapter, which is saved in the folder."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ATTENTION_MODULES} | config)
        shared = {id(weight): weight for weight in model.parameters()}
        result = peft.get_peft_model(copy.deepcopy(model, shared), config).eval()
        randomize_lora(result, seed, spread)
        if folder:
            result.save_pretrained(folder)
    return result


def randomize_lora(model, seed, spread=0.1):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, spread, generator=generator)
            elif ".modules_to_save." in name:
                weight += spread * torch.randn(weight.shape, generator=generator)


def store_adapter(adapter_folder, model_folder, to=None):
    """As the fleet would. Gives its id and its file."""
    model_config = read_model_config(EngineConfig(model=str(model_folder)))
    sizes = []
    factors = convert_adapter(*read_lora_source(str(adapter_folder), None), model_config, sizes.append)
    draft = adapter_folder / "draft"
    adapter = write_adapter(factors, draft)
    assert sizes[0] <= sizes[1] == num_adapter_params(adapter)
    return adapter, draft.rename((to or adapter_folder) / adapter_file_name(adapter))


def load_adapters(engine, *stored):
    """In an engine or a group of ranks, from slot 0 on. Gives their ids."""
    slots = {adapter: slot for slot, (adapter, _) in enumerate(stored)}
    if isinstance(engine, RankProcesses):
        engine.call("ask", functools.partial(put_adapters, stored))
        engine.call("offer", slots)
    else:
        put_adapters(stored, engine.runner)
        engine.lora_slots.set_slots(slots)
    return list(slots)
