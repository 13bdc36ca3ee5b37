"""What one engine is told. Each field is a flag of `shoal serve` and a key of its config file."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from shoal.configs.credentials import redact_url

CPU_KV_MEMORY_DIVISOR = 8  # by default a KV pool on the CPU takes one part in this many of the free memory
DEFAULT_MAX_NUM_BATCHED_TOKENS = 512  # the default for most tokens in one step, unless the device has its own

T = TypeVar("T")


def setting(default: T, description: str, **bounds: Any) -> T:
    """A field with its help text, and bounds under pydantic's names."""
    return field(default=default, metadata={"description": description, **bounds})


def secret_setting(default: T, description: str, **bounds: Any) -> T:
    """A setting that may hold a key or a password, and so is left out of `repr`."""
    return field(default=default, repr=False, metadata={"description": description, **bounds})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = field(metadata={"description": "a Hugging Face name or a folder", "min_length": 1})
    revision: str | None = setting(None, "the hub branch, tag or commit")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto", "of the weights and the KV cache; auto follows the checkpoint"
    )
    quantization: Literal["none", "int8", "int4", "fp8"] = setting(
        "none", "quantize the weights as they load; a checkpoint that is quantized already needs no flag"
    )
    calibration: str | None = setting(None, "a file from `shoal calibrate`, to smooth int8 or int4 with", min_length=1)
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = setting("auto", "of the KV cache; auto follows --dtype")
    convert: Literal["auto", "embed", "none"] = setting(
        "auto", "embed serves a generative model's vectors, and none its text; auto follows the checkpoint"
    )
    device: str = setting("auto", "cpu, cuda or a plug-in's name; auto takes cuda where there is a GPU")
    deterministic: bool | None = setting(
        None, "keep a request's bits independent of its batch, or refuse to start; default: wherever that is possible"
    )
    max_model_len: int | None = setting(None, "most tokens in prompt plus output; default: the model's", ge=2)
    max_image_tokens: int | None = setting(None, "scale larger images down to this; default: the model's", ge=64)
    max_num_seqs: int = setting(256, "most sequences in one step", ge=1, le=65536)
    max_num_batched_tokens: int | None = setting(
        None, "most tokens in one step; default: 512 on cpu, 4096 on cuda", ge=1, le=65536
    )
    kv_cache_memory_bytes: int | None = setting(
        None, "each rank's KV pool, such as 4GiB; default: what the device can spare", ge=1
    )
    kv_store: tuple[str, ...] = setting(
        (), "keep KV pages in memory://, file://, redis:// or mooncake://; repeat it, fastest first", title="URL"
    )
    kv_store_write: Literal["through", "back"] = setting(
        "through", "store each page once it is computed, or only when it is about to be evicted"
    )
    kv_transport: Literal["tcp", "mooncake"] = setting(
        "tcp", "what carries KV pages between replicas; mooncake uses RDMA where there is any"
    )
    speculative: str | None = setting(
        None, "guess tokens ahead: ngram, mtp for the model's own head, or a draft model or EAGLE head", min_length=1
    )
    num_speculative_tokens: int = setting(8, "most guesses for a sequence in one step", ge=1, le=64)
    speculative_length: Literal["adaptive", "fixed"] = setting(
        "adaptive", "guess only as far as pays at the present load, or always as far as allowed"
    )
    sparse_attention: Literal["none", "esa", "gsa", "hash", "kvstar", "double"] = setting(
        "none", "a long request's output attends to only the pages that this policy picks"
    )
    sparse_min_tokens: int = setting(2048, "tokens up to which a request stays dense", ge=1)
    sparse_budget: float | None = setting(
        None, "what it attends to: a share of the keys up to 1, or a number of tokens; default: the policy's", gt=0
    )
    sparse_refresh: int = setting(1, "tokens between fresh choices of pages", ge=1, le=16)
    sparse_calibration: str | None = setting(None, "a file from `shoal calibrate`, for double", min_length=1)
    sparse_offload_bytes: int | None = setting(
        None, "keep each rank's KV pool in this much host memory, and on the device only what is picked", ge=1
    )
    blend: bool = setting(False, "let requests reuse their documents' KV at any position")
    rerope_window: int | None = setting(
        None, "let --max-model-len pass the trained length; all keys beyond this distance count as at it", ge=1
    )
    enforce_eager: bool = setting(False, "launch each kernel by itself, with no graph or recording")
    async_scheduling: bool | None = setting(None, "schedule a step while the one before runs; default: on for cuda")
    attention_backend: Literal["auto", "flashinfer", "triton", "torch"] = setting(
        "auto", "for cuda; auto is triton, and the others give up determinism"
    )
    gpu_memory_utilization: float = setting(0.9, "the share of the GPU's memory to fill", gt=0, le=1)
    cpu_isa: Literal["auto", "avx512_bf16", "avx512", "avx2", "portable"] = setting(
        "auto", "the instruction path of the CPU kernels; auto takes the fastest"
    )
    cpu_threads: int | None = setting(None, "threads per rank; default: its share of the cores", ge=1, le=1024)
    cpu_offload_gb: float = setting(0.0, "GiB of each rank's accelerator to free by keeping weights on the host", ge=0)
    tensor_parallel_size: int = setting(1, "ranks that share each layer", ge=1)
    pipeline_parallel_size: int = setting(1, "stages that share out the layers", ge=1)
    data_parallel_size: int = setting(1, "copies of attention, each with its own requests, that share experts", ge=1)
    enable_expert_parallel: bool = setting(False, "give ranks whole experts, rather than a slice of each")
    redundant_experts: int = setting(0, "extra copies of busy experts in each layer", ge=0)
    enable_dbo: bool = setting(False, "send tokens to experts in two micro-batches, to hide the travel")
    all2all_backend: Literal["auto", "torch", "deepep"] = setting(
        "auto", "how tokens reach experts; auto takes shared memory where it can, or else torch.distributed"
    )
    max_loras: int = setting(64, "most adapters on a replica's devices at once; 0 turns adapters off", ge=0, le=4096)
    max_cpu_loras: int | None = setting(
        None, "most adapters in a rank's host memory, with those on its device; default: twice --max-loras", ge=0
    )
    lora_memory_bytes: int | None = setting(
        None, "each rank's room for adapters on its device; default: 1/16 of its weights, and at least 256MiB", ge=1
    )
    logits_processors: tuple[str, ...] = setting(
        (), "what requests may choose, each as NAME=MODULE:CLASS or NAME=FILE.py:CLASS", title="NAME=SOURCE"
    )

    def __repr__(self) -> str:
        """As a dataclass's, but without the passwords in the stores' URLs."""
        values = {own.name: getattr(self, own.name) for own in fields(self)}
        values["kv_store"] = tuple(map(redact_url, self.kv_store))
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    @property
    def processor_sources(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.logits_processors)

    @property
    def has_mixed_layouts(self) -> bool:
        """Whether KV is to pass between engines whose ranks divide the model differently."""
        return False

    @property
    def extends_context(self) -> bool:
        """Whether the context may be longer than the model's RoPE allows."""
        return bool(self.rerope_window)

    @property
    def num_dense_tokens(self) -> int:
        """`sparse_min_tokens`, in whole pages."""
        return self.sparse_min_tokens + -self.sparse_min_tokens % 16

    def sparse_from(self, prompt: int) -> int:
        """As in `Request`, for a prompt of that length."""
        return 0 if self.sparse_attention == "none" else max(prompt, self.num_dense_tokens)

    def device_flags(self) -> dict[str, str]:
        """The flags that were given and that only one device has, each with that device."""
        owners = {"attention_backend": "cuda", "gpu_memory_utilization": "cuda", "cpu_isa": "cpu", "cpu_threads": "cpu"}
        given = [name for name in owners if getattr(self, name) != getattr(EngineConfig, name)]
        return {f"--{name.replace('_', '-')}": owners[name] for name in given}
