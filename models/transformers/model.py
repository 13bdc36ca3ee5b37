"""Runs one rank's part of a model with transformers' own code."""

import functools
import inspect
import math
from collections.abc import Callable, Set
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
from shoal.models.layers.caches import LayerCaches, group_by_pool, pool_of
from shoal.models.layers.context import LayerContext
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.hub import read_json
from shoal.models.model import Model
from shoal.models.shard import ModelShard
from shoal.models.transformers import attention, validation
from shoal.models.transformers.expert_spec import EXPERT_KERNEL_LIMITS
from shoal.models.transformers.experts import KernelExperts, find_expert_modules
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
    LoadedWeights,
    build_empty_model,
    list_tensors,
    load_pretrained,
    name_model_type_in_errors,
    read_pretrained_config,
)
from shoal.models.transformers.sources import WeightSources
from shoal.models.transformers.spec import with_traced_layers
from shoal.models.transformers.threads import single_torch_thread


class TransformersModel(Model):
    """A transformers model whose matrix products, attention and experts are redirected to the backend."""

    requires_eager = True

    def __init__(self, model_config: ModelConfig, ctx: LayerContext, checkpoint: Checkpoint, max_tokens: int) -> None:
        """Loads the model and checks its logits. Raises StartupError if it cannot be served exactly."""
        super().__init__(ctx)
        hf_config = read_json(model_config.folder / "config.json")
        self.intermediate_tensors = torch.zeros(max_tokens, 0)
        self.hash_inputs = (
            hf_config,
            transformers.__version__,
            torch.__version__,
            torch.backends.cpu.get_cpu_capability(),
        )
        with name_model_type_in_errors(hf_config["model_type"]), torch.no_grad():
            self._config = read_pretrained_config(model_config.folder, hf_config["model_type"])
            self._start(model_config, ctx, checkpoint, max_tokens)

    def weight_tensors(self) -> list[Tensor]:
        matrices = [matrix.data for weight in self._matrices.values() for matrix in weight.matrices]
        return [*matrices, self.expert_store.pool.data] if self.expert_store else matrices

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        """Returns a function that writes the changed experts, and all else, since transformers may convert any of it.

        transformers loads them within that function, between steps, because it changes torch's defaults meanwhile.
        """

        def reload() -> None:
            self._fill(LoadedWeights(self._load_module(checkpoint), checkpoint, self._sources))
            if self._experts:
                self._experts.load(checkpoint, changed)

        return reload

    def __call__(self, tokens: Tensor, batch: Batch[Tensor], caches: LayerCaches, uses_lora: bool = False) -> Tensor:
        layers = enumerate(self._attention_specs)

        def attend(call: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
            index, heads = next(layers)
            sinks = options.get("s_aux")
            if sinks is not None and len(sinks) > heads.queries:
                sinks = sinks.view(-1, heads.queries)[self.shard.coords.tp_rank]
            return attention.attend_paged(self.backend, heads, caches[pool_of(heads)][index], batch, call[1:4], sinks)

        return self._run(tokens, batch.positions, batch.outputs, attend)

    def _start(self, model_config: ModelConfig, ctx: LayerContext, checkpoint: Checkpoint, max_tokens: int) -> None:
        """Loads the model, moves it to the backend, validates it, and then applies --quantization to its matrices.

        Experts on the expert kernels have their final format from the start, since they may fit in no other.
        """
        self._plan_experts(ctx, checkpoint, max_tokens)
        self._module = self._load_module(checkpoint)
        if self._experts:
            self._experts.plan_reads(checkpoint)
            self._experts.load(checkpoint, checkpoint.headers.keys())
            self._experts.install(self._module)
        weights = LoadedWeights(self._module, checkpoint, self._sources)
        self._takes_logits_to_keep = "logits_to_keep" in inspect.signature(self._module.forward).parameters
        tokens = validation.validation_tokens(model_config.vocab_size, model_config.max_model_len)
        expected = self._replace_weights(ctx, weights, tokens)
        self._module.set_attn_implementation(attention.ATTENTION_IMPLEMENTATION)
        self._is_validating = True
        self._attention_specs = self._trace_attention(tokens[:max_tokens], model_config.max_model_len)
        pages = math.ceil(len(tokens) / self.backend.page_size)
        caches = [
            {index: self.backend.new_cache(pages, heads).zero_() for index, heads in enumerate(self._attention_specs)}
        ] * 2
        run = functools.partial(run_eagerly, self.backend, lambda batch: self(batch.tokens, batch, caches))
        is_quantized = bool(ctx.quant_plan.quant_forms or (self._experts and ctx.quant_plan.weight_kind))
        validation.validate_logits(
            self.backend, run, tokens, expected, max_tokens, model_config.max_model_len, is_quantized
        )
        self._is_validating = False
        self._attention_specs = [replace(heads, coded=ctx.quant_plan.kv_cache_kind) for heads in self._attention_specs]
        self.cache_specs = group_by_pool(list(enumerate(self._attention_specs)))
        if ctx.quant_plan.weight_kind:
            for weight in self._matrices.values():
                weight.allocate(ctx.quant_plan)
            self._fill(weights)

    def _plan_experts(self, ctx: LayerContext, checkpoint: Checkpoint, max_tokens: int) -> None:
        """Finds where each weight is stored, and allocates this rank's experts if the expert kernels can run them.

        If they cannot, transformers' code loops over the experts, and every rank has them all.
        """
        empty_model = build_empty_model(self._config)
        self._sources = WeightSources(empty_model, checkpoint.headers)
        module_names = find_expert_modules(empty_model, self._sources, ctx.shard.spec)
        self._experts = KernelExperts(ctx, module_names, max_tokens) if module_names else None
        if self._experts:
            self.expert_store = self._experts.store
        elif ctx.shard.layout.expert_parallel:
            raise StartupError(f"--enable-expert-parallel cannot divide its experts: {EXPERT_KERNEL_LIMITS}")
        else:
            self.shard = ModelShard(replace(ctx.shard.spec, moe=None), ctx.shard.layout, ctx.shard.rank)

    def _load_module(self, checkpoint: Checkpoint) -> Any:
        left_out = self._experts.weight_names if self._experts else set()
        return load_pretrained(self._config, checkpoint, self._sources, left_out)

    def _replace_weights(self, ctx: LayerContext, weights: LoadedWeights, tokens: list[int]) -> Tensor:
        """Moves the matrices to the backend, and leaves placeholders in the model.

        A run of `tokens` in plain torch shows how each is used. Returns that run's logits. It dequantizes one
        matrix at a time, and already has the experts on their kernels, so that no rank reads another's.
        """
        self._tensors = list_tensors(self._module)
        device = self.backend.device
        replaced = {
            name: parameter
            for name, parameter in self._module.named_parameters()
            if parameter.dim() in (2, 3) and parameter.numel()
        }
        for name, tensor in self._tensors.items():
            tensor.data = (
                new_placeholder(tensor.shape, tensor.device) if name in replaced else _float32_copy(tensor.data)
            )
        self.backend.in_graph = False
        with WeightTracingMode(replaced, weights, self.backend.dtype) as trace:
            logits: Tensor = self._module(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

        plan = self._module.tp_plan or {}
        use_kinds = {tp_plan_key(name): kinds for name, kinds in trace.use_kinds.items()}
        if ctx.tp_collective and not (self._experts or set(ROWWISE_STYLES).intersection(plan.values())):
            raise StartupError("transformers has no plan that cuts it among tensor-parallel ranks")
        # An expert that no token met is used as the others are.
        on_backend = [name for name in replaced if tp_plan_key(name) in use_kinds]
        plain = {name for name in replaced if tp_plan_key(name) in set(map(tp_plan_key, trace.directly_used))}
        self._matrices = {
            name: ShardedWeight(ctx, name, replaced[name].shape, use_kinds[tp_plan_key(name)], plan, self._sources)
            for name in on_backend
        }
        for weight in self._matrices.values():
            weight.allocate(replace(ctx.quant_plan, weight_kind=None))
        self._plain = self._tensors.keys() - replaced.keys() | plain
        for name, tensor in self._tensors.items():
            tensor.data = (
                _float32_copy(weights[name]).to(device)
                if name in self._plain
                else new_placeholder(tensor.shape, device)
            )
        self._locations = locations_by_address({name: replaced[name] for name in on_backend})
        self._fill(weights)
        return logits

    def _fill(self, weights: LoadedWeights) -> None:
        for weight in self._matrices.values():
            weight.fill(weights)
        for name in self._plain:
            self._tensors[name].data.copy_(weights[name])

    def _trace_attention(self, tokens: list[int], max_model_len: int) -> list[Heads]:
        """Runs the model once, and returns the shape of each attention call in order."""
        found: list[Heads] = []

        def record(call: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
            found.append(attention.infer_attention_spec(self.backend, max_model_len, call, options))
            return call[1].new_zeros(1, len(tokens), found[-1].queries, call[3].shape[3])  # type: ignore[no-any-return]

        positions = torch.arange(len(tokens), device=self.backend.device)
        self._run(torch.tensor(tokens, device=self.backend.device), positions, positions, record)
        if not found:
            raise StartupError("none of its layers uses transformers' attention interface")
        spec = with_traced_layers(self.shard.spec, [heads.window for heads in found], self.shard.layout.tp_size)
        self.shard = ModelShard(spec, self.shard.layout, self.shard.rank)
        return [replace(heads, sheds=self.backend.sheds and bool(heads.window)) for heads in found]

    def _run(self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """Runs the model with `attend` as its attention, and returns the float32 logits of the tokens `outputs`."""
        given = {"input_ids": tokens[None].long(), "position_ids": positions[None].long(), "use_cache": False}
        wanted = outputs.long() if len(outputs) else positions.new_zeros(1).long()
        if self._takes_logits_to_keep:
            given["logits_to_keep"] = wanted
        with torch.no_grad(), single_torch_thread(), KernelDispatchMode(self._locations, self._multiply, attend):
            logits: Tensor = self._module(**given).logits[0]
        return (logits if self._takes_logits_to_keep else logits[wanted])[: len(outputs)].float().contiguous()

    def _multiply(self, location: WeightLocation, use: WeightUse) -> Tensor:
        if self._is_validating and use.kind == "lookup" and not 0 <= use.x.min() <= use.x.max() < len(use.weight):
            raise StartupError(f"{location.name} is too short for this --max-model-len")
        return self._matrices[location.name].apply(location, use)


def _float32_copy(tensor: Tensor) -> Tensor:
    """Returns a copy of the tensor, in float32 if it holds floats."""
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
