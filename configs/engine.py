"""The settings of one engine. Each field is a flag of `shoal serve` and a key of its config file."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from shoal.configs.credentials import redact_url

CPU_KV_MEMORY_DIVISOR = 8  # by default a KV pool on the CPU takes one part in this many of the free memory
DEFAULT_MAX_NUM_BATCHED_TOKENS = 512  # the token budget of a step, unless the device has its own default

T = TypeVar("T")


def setting(default: T, description: str, **bounds: Any) -> T:
    """Returns a dataclass field with its help text, and with bounds under pydantic's names."""
    return field(default=default, metadata={"description": description, **bounds})


def secret_setting(default: T, description: str, **bounds: Any) -> T:
    """Returns a setting that may hold a key or a password, and so is left out of `repr`."""
    return field(default=default, repr=False, metadata={"description": description, **bounds})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Which model an engine loads, and how it runs it."""

    model: str = field(
        metadata={"description": "the model's Hugging Face name, local folder, or s3:// or gs:// URL", "min_length": 1}
    )
    revision: str | None = setting(None, "the branch, tag or commit of the model on the Hugging Face hub")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto", "the data type of the weights and the KV cache; auto follows the checkpoint"
    )
    quantization: Literal["none", "int8", "int4", "fp8"] = setting(
        "none", "quantize the weights as they load; a checkpoint that is already quantized needs no flag"
    )
    calibration: str | None = setting(
        None, "a file from `shoal calibrate`, used to smooth int8 or int4 quantization", min_length=1
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = setting(
        "auto", "the data type of the KV cache; auto follows --dtype"
    )
    convert: Literal["auto", "embed", "none"] = setting(
        "auto",
        "embed serves a generative model as an embedding model, and none serves it for generation; "
        "auto follows the checkpoint",
    )
    device: str = setting(
        "auto", "the device to run on: cpu, cuda or a plug-in's name; auto picks cuda if there is a GPU"
    )
    deterministic: bool | None = setting(
        None, "make each request's output bit-identical in any batch, or refuse to start; default: on where possible"
    )
    max_model_len: int | None = setting(
        None, "the context length, in prompt plus output tokens; default: the model's", ge=2
    )
    max_image_tokens: int | None = setting(
        None, "the maximum tokens per image; larger images are scaled down; default: the model's", ge=64
    )
    max_num_seqs: int = setting(256, "the maximum number of sequences in one step", ge=1, le=65536)
    max_num_batched_tokens: int | None = setting(
        None, "the maximum number of tokens in one step; default: 512 on cpu, 4096 on cuda", ge=1, le=65536
    )
    kv_cache_memory_bytes: int | None = setting(
        None, "the size of each rank's KV cache, such as 4GiB; default: what the device can spare", ge=1
    )
    kv_store: tuple[str, ...] = setting(
        (),
        "offload KV pages to a memory://, file://, redis:// or mooncake:// store; repeat it for tiers, fastest first",
        title="URL",
    )
    kv_store_write: Literal["through", "back"] = setting(
        "through",
        "when a KV page goes to the store: through, as soon as it is computed; back, just before it is evicted",
    )
    kv_transport: Literal["tcp", "mooncake"] = setting(
        "tcp", "how KV pages are transferred between replicas; mooncake uses RDMA where it is available"
    )
    speculative: str | None = setting(
        None,
        "speculative decoding: ngram, mtp (the model's MTP head), or the name of a draft model or EAGLE head",
        min_length=1,
    )
    num_speculative_tokens: int = setting(8, "the maximum number of draft tokens per sequence in one step", ge=1, le=64)
    speculative_length: Literal["adaptive", "fixed"] = setting(
        "adaptive",
        "adaptive drafts only as many tokens as pay off at the current load; fixed always drafts the maximum",
    )
    sparse_attention: Literal["none", "esa", "gsa", "hash", "kvstar", "double"] = setting(
        "none", "the sparse attention policy, which selects the KV pages that a long request's output attends to"
    )
    sparse_min_tokens: int = setting(2048, "the length in tokens up to which a request uses dense attention", ge=1)
    sparse_budget: float | None = setting(
        None,
        "how much sparse attention attends to: a fraction of the keys (up to 1) or a number of tokens; "
        "default: the policy's",
        gt=0,
    )
    sparse_refresh: int = setting(
        1, "the number of tokens after which sparse attention selects pages again", ge=1, le=16
    )
    sparse_calibration: str | None = setting(
        None, "a file from `shoal calibrate`, for --sparse-attention double", min_length=1
    )
    sparse_offload_bytes: int | None = setting(
        None, "keep each rank's KV cache in this much host memory, with only the selected pages on the device", ge=1
    )
    blend: bool = setting(
        False, "let requests reuse the cached KV of their blend_documents at any position in a prompt"
    )
    rerope_window: int | None = setting(
        None,
        "use ReRoPE, so that --max-model-len can exceed the trained length; "
        "distances between tokens are clamped to this window",
        ge=1,
    )
    enforce_eager: bool = setting(False, "launch each kernel separately, without CUDA graphs or CPU recordings")
    async_scheduling: bool | None = setting(
        None, "schedule the next step while the current one runs; default: on for cuda"
    )
    attention_backend: Literal["auto", "flashinfer", "triton", "torch"] = setting(
        "auto", "the attention kernels on cuda; auto is triton, and the others are not deterministic"
    )
    gpu_memory_utilization: float = setting(0.9, "the fraction of each GPU's memory to use", gt=0, le=1)
    cpu_isa: Literal["auto", "avx512_bf16", "avx512", "avx2", "portable"] = setting(
        "auto", "the instruction set of the CPU kernels; auto picks the fastest"
    )
    cpu_threads: int | None = setting(
        None, "the number of threads per rank; default: its share of the cores", ge=1, le=1024
    )
    cpu_offload_gb: float = setting(
        0.0, "the GiB of each rank's weights to offload from the accelerator to host memory", ge=0
    )
    tensor_parallel_size: int = setting(1, "the number of ranks that each layer is sharded across", ge=1)
    pipeline_parallel_size: int = setting(1, "the number of pipeline stages that the layers are divided among", ge=1)
    data_parallel_size: int = setting(
        1,
        "the number of engines in a replica, each with its own attention and requests, that share the MoE experts",
        ge=1,
    )
    enable_expert_parallel: bool = setting(
        False, "give each rank whole MoE experts, rather than a shard of every expert"
    )
    redundant_experts: int = setting(0, "the number of extra copies of busy experts in each MoE layer", ge=0)
    enable_dbo: bool = setting(
        False,
        "dual-batch overlap: dispatch tokens to experts in two micro-batches, to overlap communication with compute",
    )
    all2all_backend: Literal["auto", "torch", "deepep"] = setting(
        "auto", "how tokens are dispatched to experts; auto uses shared memory where it can, or else torch.distributed"
    )
    max_loras: int = setting(
        64, "the maximum number of LoRA adapters on a replica's devices at once; 0 disables LoRA", ge=0, le=4096
    )
    max_cpu_loras: int | None = setting(
        None,
        "the maximum number of LoRA adapters in a rank's host memory, counting those on its device; "
        "default: twice --max-loras",
        ge=0,
    )
    lora_memory_bytes: int | None = setting(
        None, "each rank's device memory for LoRA adapters; default: 1/16 of its weights, and at least 256MiB", ge=1
    )
    logits_processors: tuple[str, ...] = setting(
        (),
        "custom logits processors that requests may select, each as NAME=MODULE:CLASS or NAME=FILE.py:CLASS",
        title="NAME=SOURCE",
    )

    def __repr__(self) -> str:
        """Returns a dataclass's repr, without the passwords in the KV stores' URLs."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        values["kv_store"] = tuple(map(redact_url, self.kv_store))
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    @property
    def processor_sources(self) -> dict[str, str]:
        """The source of each custom logits processor, by name."""
        return dict(entry.split("=", 1) for entry in self.logits_processors)

    @property
    def has_mixed_layouts(self) -> bool:
        """True if KV is transferred between engines that shard the model differently."""
        return False

    @property
    def extends_context(self) -> bool:
        """True if the context may be longer than the model's RoPE allows."""
        return bool(self.rerope_window)

    @property
    def num_dense_tokens(self) -> int:
        """The value of `sparse_min_tokens`, rounded up to whole pages of 16 tokens."""
        return self.sparse_min_tokens + -self.sparse_min_tokens % 16

    def sparse_from(self, prompt: int) -> int:
        """Returns `Request.sparse_from` for a prompt of that length: where attention becomes sparse, or 0."""
        return 0 if self.sparse_attention == "none" else max(prompt, self.num_dense_tokens)

    def device_flags(self) -> dict[str, str]:
        """Returns the device-specific flags that were given, each with the device that it applies to."""
        device_by_field = {
            "attention_backend": "cuda",
            "gpu_memory_utilization": "cuda",
            "cpu_isa": "cpu",
            "cpu_threads": "cpu",
        }
        given = [name for name in device_by_field if getattr(self, name) != getattr(EngineConfig, name)]
        return {f"--{name.replace('_', '-')}": device_by_field[name] for name in given}
