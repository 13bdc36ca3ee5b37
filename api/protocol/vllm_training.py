"""The bodies of vLLM's routes for trainers, and of those that SkyRL and prime-rl add to vLLM."""

import base64
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, StrictInt, model_validator

from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.protocol.training import (
    InitUpdateGroupBody,
    PrintableName,
    UpdateFromDistributedBody,
    WeightVersionLabel,
)

VllmPauseMode = Literal["abort", "wait", "keep"]
BufferBytes = Annotated[StrictInt, Field(ge=1024)]

# vLLM's calls name no group, since a server has only one.
VLLM_GROUP = "vllm"
PRIME_RL_GROUP = "prime-rl"

UNKNOWN_PACKING = (
    "vLLM packs these tensors differently from 0.35 on, and the trainer does not say which version it has; "
    "start the fleet with --trainer-vllm-version"
)

_DEFAULT_BUFFER_BYTES = 1 << 30
_FIRST_CHUNKING_VERSION = (0, 35)
_UNIQUE_ID_PATTERN = r"^[A-Za-z0-9+/]{171}=$"  # base64 of 128 bytes


class StatelessGroupBody(InitUpdateGroupBody):
    """Describes a stateless group. Its ranks meet at the trainer's TCP store, unless they are given NCCL's id."""

    master_address: str = Field("", max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$")
    master_port: int = Field(0, ge=1, le=65535)
    nccl_unique_id_b64: str | None = Field(None, pattern=_UNIQUE_ID_PATTERN)

    @model_validator(mode="after")
    def _check_rendezvous(self) -> Self:
        has_unique_id = bool(self.nccl_unique_id_b64)
        if has_unique_id in (bool(self.master_address), bool(self.master_port)):
            raise ValueError("give either master_address and master_port, or nccl_unique_id_b64")
        return self

    @property
    def unique_id(self) -> bytes:
        return base64.b64decode(self.nccl_unique_id_b64 or "")


class PrimeRlGroupBody(StatelessGroupBody):
    """Describes the group of a prime-rl trainer."""


class VllmGroupBody(StatelessGroupBody):
    """The `init_info` of vLLM's `nccl` backend."""

    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = _DEFAULT_BUFFER_BYTES
    # The trainer's version, which is not one of vLLM's fields. By default it is `--trainer-vllm-version`.
    vllm_version: str | None = Field(None, pattern=r"^\d{1,4}\.\d{1,4}(\..*)?$")
    # These say how vLLM would receive and load the tensors, and change nothing that is sent:
    packed_num_buffers: int | None = None
    use_load_plan: bool | None = None
    metadata: list[Any] | None = Field(None, exclude=True)

    @property
    def packs_in_chunks(self) -> bool | None:
        """Whether the trainer packs as vLLM does from 0.35 on, or None if that cannot be known."""
        # vLLM's own trainer sends every field that it knows, and `use_load_plan` came with 0.34.
        if self.packed_num_buffers is not None and self.use_load_plan is None:
            return False
        if not self.vllm_version:
            return None
        return tuple(map(int, self.vllm_version.split(".")[:2])) >= _FIRST_CHUNKING_VERSION


class VllmIpcBody(ModelScopedBody):
    """The `update_info` of vLLM's `ipc` backend."""

    names: list[PrintableName] = Field(fail_fast=True)
    ipc_handles_pickled: str
    # The handles say these too:
    dtype_names: list[Any] = Field([])
    shapes: list[Any] = Field([])
    # These are set only in a packed transfer, which is refused:
    chunk_capacity: None = None
    last: Literal[False] = False


class VllmBroadcastBody(UpdateFromDistributedBody):
    """The `update_info` of vLLM's `nccl` backend. With no `names`, the last call's tensors come again."""

    INIT_ROUTE: ClassVar[str] = "/init_weight_transfer_engine"

    src: StrictInt = Field(0, ge=0)  # the trainer's rank that broadcasts
    load_format: None = None
    notes: None = None
    # Up to vLLM 0.27 these come here, and not in `init_info`:
    packed: bool | None = None
    packed_buffer_size_bytes: BufferBytes = _DEFAULT_BUFFER_BYTES
    packed_num_buffers: int | None = None
    is_checkpoint_format: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _rename_dtypes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        renamed = {"dtypes" if key == "dtype_names" else key: value for key, value in fields.items()}
        return {"names": [], "dtypes": [], "shapes": []} | renamed


class InitWeightTransferBody(ModelScopedBody):
    """The body of `/init_weight_transfer_engine`."""

    init_info: dict[str, Any]


class StartWeightUpdateBody(ModelScopedBody):
    """The body of `/start_weight_update`."""

    is_checkpoint_format: Literal[True] = True  # the other format is that of vLLM's own kernels


class UpdateWeightsBody(ModelScopedBody):
    """The body of `/update_weights`. A list has an entry for each of the server's ranks, and the fleet is one rank."""

    update_info: dict[str, Any] | Annotated[list[dict[str, Any]], Field(min_length=1, max_length=1)]


class FinishWeightUpdateBody(ModelScopedBody):
    """The body of `/finish_weight_update`."""

    weight_version: WeightVersionLabel | None = None


class VllmPauseBody(ModelScopedBody):
    """The fields of `/pause`."""

    mode: VllmPauseMode = "abort"
    clear_cache: bool = True


class SleepBody(ModelScopedBody):
    """The fields of `/sleep`. Level 0 only pauses. Levels 1 and 2 are alike, since the store keeps the weights."""

    level: int = Field(1, ge=0, le=2)
    mode: VllmPauseMode = "abort"


class WakeUpBody(ModelScopedBody):
    """The fields of `/wake_up`."""

    tags: list[Literal["weights", "kv_cache", "scheduling"]] = Field([])  # none means all


class ResetPrefixCacheBody(ModelScopedBody):
    """The fields of `/reset_prefix_cache`."""

    reset_running_requests: bool = False
    reset_external: bool = False

    @model_validator(mode="after")
    def _refuse_external(self) -> Self:
        if self.reset_external:
            raise ValueError("a KV store cannot be reset, and need not be: its keys depend on the weights")
        return self


class AbortRequestsBody(ModelScopedBody):
    """The body of `/abort_requests`."""

    request_ids: list[PrintableName] = Field([], max_length=1024)  # none means all


class CollectiveRpcBody(ModelScopedBody):
    """The body of `/collective_rpc`, by which SkyRL calls the methods that it adds to vLLM's workers."""

    method: PrintableName
    kwargs: dict[str, Any] = Field({})


class SleepForWeightSyncBody(ModelScopedBody):
    """The arguments of SkyRL's `skyrl_sleep_for_weight_sync`."""

    offload_kv: bool = True  # either way, running requests compute their KV again on waking


class InitBroadcasterBody(ModelScopedBody):
    """The body of prime-rl's `/init_broadcaster`. Its ranks and its size leave out the trainer."""

    host: PrintableName
    port: int
    rank_offset: int = Field(ge=0)
    inference_world_size: int = Field(ge=1)
    timeout: float | None = None  # the fleet has its own
    quantize_in_weight_transfer: bool = False
    session_id: str | None = None

    @model_validator(mode="after")
    def _refuse_other_transports(self) -> Self:
        if self.quantize_in_weight_transfer:
            raise ValueError("quantize_in_weight_transfer sends the layout of vLLM's kernels; turn it off")
        if self.session_id is not None:
            raise ValueError("the nixl transport is not supported; use nccl or filesystem")
        return self


class PrimeRlUpdateBody(ModelScopedBody):
    """The body of prime-rl's `/update_weights`."""

    weight_dir: str | None = None  # ignored if the trainer has a group


class PrimeRlBroadcastBody(UpdateFromDistributedBody):
    """Has the fleet receive a model from a prime-rl trainer, whose broadcasts themselves list the tensors."""

    INIT_ROUTE: ClassVar[str] = "/init_broadcaster"
