"""A model of transformers', as one rank runs it."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Batch
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.replay import run_eagerly
from shoal.models.config import ModelConfig
from shoal.models.layers.linear import LayerContext
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.hub import read_json
from shoal.models.model import LayerCaches, Model
from shoal.models.shard import ModelShard
from shoal.models.transformers import attention, validation
from shoal.models.transformers.matrices import ROWWISE_STYLES, ShardedWeight, tp_plan_key
from shoal.models.transformers.modes import (
    KernelDispatchMode,
    WeightLocation,
    WeightTracingMode,
    WeightUse,
    locations_by_address,
    new_placeholder,
)
from shoal.models.transformers.pretrained import (
    list_tensors,
    load_pretrained,
    read_pretrained_config,
    silence_transformers,
)
from shoal.models.transformers.spec import with_traced_layers


class TransformersModel(Model):
    requires_eager = True

    def __init__(self, card: ModelConfig, rig: LayerContext, rows: int) -> None:
        """Raises StartupError unless it has given the right logits."""
        super().__init__(rig)
        described = read_json(card.folder / "config.json")
        self.intermediate_tensors = torch.zeros(rows, 0)
        self.hash_inputs = (
            described,
            transformers.__version__,
            torch.__version__,
            torch.backends.cpu.get_cpu_capability(),
        )
        try:
            with silence_transformers(), torch.no_grad():
                self._config = read_pretrained_config(card.folder, described["model_type"])
                self._start(card, rig, rows)
        except Exception as error:  # anything that its code raises
            cause = error if isinstance(error, StartupError) else f"{type(error).__name__}: {error}".partition("\n")[0]
            raise StartupError(f"model type {described['model_type']!r} cannot be served: {cause}") from error

    def weight_tensors(self) -> list[Tensor]:
        return [matrix.data for held in self._matrices.values() for matrix in held.matrices]

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        """Only transformers knows what it makes of each tensor, so all are written. It loads them between the steps
        too, since it changes torch's defaults meanwhile."""
        return lambda: self._fill(list_tensors(load_pretrained(self._config, checkpoint)))

    def __call__(self, tokens: Tensor, batch: Batch[Tensor], caches: LayerCaches, adapted: bool = False) -> Tensor:
        layers = enumerate(self._heads)

        def attend(call: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
            index, heads = next(layers)
            if (sinks := options.get("s_aux")) is not None and len(sinks) > heads.queries:
                sinks = sinks.view(-1, heads.queries)[self.shard.coords.tp_rank]
            return attention.attend_paged(self.backend, heads, caches[heads.sheds][index], batch, call[1:4], sinks)

        return self._run(tokens, batch.positions, batch.outputs, attend)

    def _start(self, card: ModelConfig, rig: LayerContext, rows: int) -> None:
        self._module = load_pretrained(self._config, Checkpoint(card.headers))
        text = self._module.config.get_text_config()
        if getattr(text, "attn_temperature_tuning", False) and max(card.max_model_len, rows + 1) > text.floor_scale:
            raise StartupError(f"it scales its queries by their rows past {text.floor_scale}; lower --max-model-len")
        self._keeps = "logits_to_keep" in inspect.signature(self._module.forward).parameters
        tokens = validation.validation_tokens(card.vocab_size, card.max_model_len)
        expected = self._take_weights(rig, tokens)
        self._module.set_attn_implementation(attention.ATTENTION_IMPLEMENTATION)
        self._trying = True
        self._heads = self._find_heads(tokens[:rows], card.max_model_len)
        pages = math.ceil(len(tokens) / self.backend.page_size)
        caches = [{n: self.backend.new_cache(pages, h).zero_() for n, h in enumerate(self._heads)}] * 2
        run = functools.partial(run_eagerly, self.backend, lambda batch: self(batch.tokens, batch, caches))
        validation.validate_logits(self.backend, run, tokens, expected, rows, card.max_model_len)
        self._trying = False
        self._heads = [replace(heads, coded=rig.quant_plan.kv_cache_kind) for heads in self._heads]
        self.cache_specs = [{n: h for n, h in enumerate(self._heads) if h.sheds == annex} for annex in (False, True)]
        if rig.quant_plan.weight_kind:
            for name, held in self._matrices.items():
                held.quantize(name)
            self.prepare_reload(Checkpoint(card.headers), card.headers.keys())()

    def _take_weights(self, rig: LayerContext, tokens: list[int]) -> Tensor:
        """Gives the logits of the run that shows how each is used."""
        self._tensors = list_tensors(self._module)
        weights, device = {name: tensor.data for name, tensor in self._tensors.items()}, self.backend.device
        standing = {name: own for name, own in self._module.named_parameters() if own.dim() in (2, 3) and own.numel()}
        for name, tensor in self._tensors.items():
            tensor.data = new_placeholder(tensor.shape, tensor.device) if name in standing else _widened(tensor.data)
        with WeightTracingMode(standing, weights, self.backend.dtype) as survey:
            logits: Tensor = self._module(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

        plan, ways = self._module.tp_plan or {}, {tp_plan_key(name): own for name, own in survey.use_kinds.items()}
        if rig.tp_collective and not set(ROWWISE_STYLES).intersection(plan.values()):
            raise StartupError("transformers has no plan that cuts it among tensor-parallel ranks")
        # An expert that no token met is used as the others are.
        held = [name for name in standing if tp_plan_key(name) in ways]
        plain = {name for name in standing if tp_plan_key(name) in set(map(tp_plan_key, survey.directly_used))}
        self._matrices = {
            name: ShardedWeight(rig, name, weights[name].shape, ways[tp_plan_key(name)], plan) for name in held
        }
        self._plain = self._tensors.keys() - standing.keys() | plain
        for name, tensor in self._tensors.items():
            tensor.data = (
                _widened(weights[name]).to(device) if name in self._plain else new_placeholder(tensor.shape, device)
            )
        self._places = locations_by_address({name: standing[name] for name in held})
        self._fill(weights)
        return logits

    def _fill(self, weights: dict[str, Tensor]) -> None:
        for name, held in self._matrices.items():
            held.fill(weights[name])
        for name in self._plain:
            self._tensors[name].data.copy_(weights[name])

    def _find_heads(self, tokens: list[int], context: int) -> list[Heads]:
        found: list[Heads] = []

        def note(call: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
            found.append(attention.infer_attention_spec(self.backend, context, call, options))
            return call[1].new_zeros(1, len(tokens), found[-1].queries, call[3].shape[3])  # type: ignore[no-any-return]

        positions = torch.arange(len(tokens), device=self.backend.device)
        self._run(torch.tensor(tokens, device=self.backend.device), positions, positions, note)
        if not found:
            raise StartupError("none of its layers uses transformers' attention interface")
        spec = with_traced_layers(self.shard.spec, [heads.window for heads in found], self.shard.layout.tp_size)
        self.shard = ModelShard(spec, self.shard.layout, self.shard.rank)
        return [replace(heads, sheds=self.backend.sheds and bool(heads.window)) for heads in found]

    def _run(self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        given = {"input_ids": tokens[None].long(), "position_ids": positions[None].long(), "use_cache": False}
        wanted = outputs.long() if len(outputs) else positions.new_zeros(1).long()
        with torch.no_grad(), single_torch_thread(), KernelDispatchMode(self._places, self._multiply, attend):
            logits: Tensor = self._module(**given, **{"logits_to_keep": wanted} if self._keeps else {}).logits[0]
        return (logits if self._keeps else logits[wanted])[: len(outputs)].float().contiguous()

    def _multiply(self, place: WeightLocation, use: WeightUse) -> Tensor:
        if self._trying and use.kind == "lookup" and not 0 <= use.x.min() <= use.x.max() < len(use.weight):
            raise StartupError(f"{place.name} is too short for this --max-model-len")
        return self._matrices[place.name].apply(place, use)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


@contextlib.contextmanager
def single_torch_thread() -> Iterator[None]:
    """torch's threads would cut a row in two, and take the cores from ours."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
