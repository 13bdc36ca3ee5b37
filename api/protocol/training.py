"""The bodies of the routes with which a trainer controls a model. Their fields are SGLang's, and a few more."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.protocol.weight_buckets import SHARED_MEMORY_NAME_PATTERN
from shoal.engine.request import MemoryTag

InFlight = Literal["recompute", "keep", "finish", "abort"]  # what an update does with running requests
PauseMode = Literal["abort", "retract", "in_place"]
FleetPauseMode = PauseMode | Literal["wait"]  # with vLLM's mode in which running requests finish first

PrintableName = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$")]
WeightVersionLabel = Annotated[
    PrintableName, BeforeValidator(lambda value: str(value) if type(value) is int else value)
]


class UpdateOptions(ModelScopedBody):
    """The options that any call of a weight update may carry."""

    weight_version: WeightVersionLabel | None = None
    in_flight: InFlight | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True
    transaction: PrintableName | None = None
    selector: Literal["all", "target"] = "all"
    # These have no effect, since an update takes no device memory and leaves the graphs valid:
    torch_empty_cache: bool = False
    recapture_cuda_graph: bool = False

    @model_validator(mode="after")
    def _resolve_in_flight(self) -> Self:
        if self.abort_all_requests and self.in_flight not in (None, "abort"):
            raise ValueError(f"abort_all_requests contradicts in_flight {self.in_flight!r}")
        if self.abort_all_requests:
            self.in_flight = "abort"
        elif self.in_flight is None and not self.flush_cache:
            self.in_flight = "keep"
        return self


class BeginUpdateBody(UpdateOptions):
    """The body of `/begin_weight_update`."""

    exclusive: bool = False  # only calls that name the transaction belong to it
    # A buffer's name; the reply says whether the gateway can open it.
    shared_memory: str | None = Field(None, pattern=SHARED_MEMORY_NAME_PATTERN)
    direct: bool = False  # the reply then says to which nodes the trainer can send its buckets


class UpdateFromNodeBody(UpdateOptions):
    """The body of `/update_weights_from_node`: a bucket that a node has taken from the trainer, and its name there."""

    node: StrictInt = Field(ge=0)  # an index into the nodes that `/begin_weight_update` listed
    name: PrintableName


class UpdateFromSharedMemoryBody(UpdateOptions):
    """The body of `/update_weights_from_shared_memory`: a buffer whose first `size` bytes are a bucket."""

    name: str = Field(pattern=SHARED_MEMORY_NAME_PATTERN)
    size: StrictInt = Field(ge=1)


class UpdateFromDiskBody(UpdateOptions):
    """The body of `/update_weights_from_disk`."""

    model_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
    load_format: Literal["auto", "safetensors"] | None = None
    is_async: Literal[False] = False
    keep_pause: Literal[False] = False


class UpdateGroupBody(ModelScopedBody):
    """A body that names a torch.distributed group for weight updates."""

    group_name: PrintableName = "weight_update_group"


class InitUpdateGroupBody(UpdateGroupBody):
    """The body of `/init_weights_update_group`."""

    master_address: PrintableName
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1)
    world_size: int = Field(ge=2, le=65536)
    backend: Literal["nccl", "gloo"] = "nccl"

    @model_validator(mode="after")
    def _check_rank_offset(self) -> Self:
        if self.rank_offset >= self.world_size:
            raise ValueError("rank_offset must be below world_size")
        return self


class UpdateFromDistributedBody(UpdateOptions, UpdateGroupBody):
    """The body of `/update_weights_from_distributed`, which announces the tensors that the trainer will broadcast."""

    INIT_ROUTE: ClassVar[str] = "/init_weights_update_group"  # for errors: the route that makes its group

    names: list[PrintableName] = Field(fail_fast=True)
    dtypes: list[PrintableName] = Field(fail_fast=True)
    shapes: list[Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(max_length=8)]] = Field(fail_fast=True)
    load_format: Literal["flattened_bucket"] | None = None
    notes: str | None = None  # a `BucketMetadata`, as JSON

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise ValueError("names, dtypes and shapes must have one length")
        return self


class PauseGenerationBody(ModelScopedBody):
    """The body of `/pause_generation`."""

    mode: PauseMode = "abort"


class ContinueGenerationBody(ModelScopedBody):
    """The body of `/continue_generation`."""

    torch_empty_cache: bool = True


class MemoryOccupationBody(ModelScopedBody):
    """The body of `/release_memory_occupation` and `/resume_memory_occupation`."""

    tags: list[MemoryTag] = Field([])  # none means all


class AbortRequestBody(ModelScopedBody):
    """The body of `/abort_request`."""

    rid: str = Field("", max_length=1024)
    abort_all: bool = False


class UpdateWeightVersionBody(ModelScopedBody):
    """The body of `/update_weight_version`."""

    new_version: WeightVersionLabel
    abort_all_requests: bool = True


class FlushCacheBody(ModelScopedBody):
    """The body of `/flush_cache`."""

    timeout: float = 0  # a flush never has to wait


class GetWeightsByNameBody(ModelScopedBody):
    """The body of `/get_weights_by_name`."""

    name: PrintableName
    truncate_size: int = Field(100, ge=0)


class CheckWeightsBody(ModelScopedBody):
    """The body of a call that checksums, snapshots, resets or compares the weights."""

    action: Literal["checksum", "snapshot", "reset_tensors", "compare"] = "checksum"


class RegisterWorkerBody(ModelScopedBody):
    """The body with which a trainer registers a worker, as it would with SGLang's router."""

    url: str = Field(max_length=2048)
    worker_type: Literal["regular"] = "regular"
