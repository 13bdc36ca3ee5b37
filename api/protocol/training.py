"""The bodies of the routes that a trainer controls a model with. Their fields are SGLang's, and a few more."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.protocol.weight_buckets import SHARED_MEMORY_NAME_PATTERN
from shoal.engine.request import MemoryTag

InFlight = Literal["recompute", "keep", "finish", "abort"]
PauseMode = Literal["abort", "retract", "in_place"]

PrintableName = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$")]
WeightVersionLabel = Annotated[
    PrintableName, BeforeValidator(lambda value: str(value) if type(value) is int else value)
]


class UpdateOptions(ModelScopedBody):
    """What any call of an update can say of it."""

    weight_version: WeightVersionLabel | None = None
    in_flight: InFlight | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True
    transaction: PrintableName | None = None
    selector: Literal["all", "target"] = "all"
    # An update takes no memory from the device, and leaves its graphs valid:
    torch_empty_cache: bool = False
    recapture_cuda_graph: bool = False

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.abort_all_requests and self.in_flight not in (None, "abort"):
            raise ValueError(f"abort_all_requests contradicts in_flight {self.in_flight!r}")
        self.in_flight = (
            "abort" if self.abort_all_requests else self.in_flight or (None if self.flush_cache else "keep")
        )
        return self


class BeginUpdateBody(UpdateOptions):
    exclusive: bool = False  # only calls that name the transaction belong to it
    shared_memory: str | None = Field(None, pattern=SHARED_MEMORY_NAME_PATTERN)  # to learn whether the gateway sees it


class UpdateFromSharedMemoryBody(UpdateOptions):
    name: str = Field(pattern=SHARED_MEMORY_NAME_PATTERN)
    size: StrictInt = Field(ge=1)


class UpdateFromDiskBody(UpdateOptions):
    model_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
    load_format: Literal["auto", "safetensors"] | None = None
    is_async: Literal[False] = False
    keep_pause: Literal[False] = False


class UpdateGroupBody(ModelScopedBody):
    group_name: PrintableName = "weight_update_group"


class InitUpdateGroupBody(UpdateGroupBody):
    master_address: PrintableName
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1)
    world_size: int = Field(ge=2, le=65536)
    backend: Literal["nccl", "gloo"] = "nccl"

    @model_validator(mode="after")
    def _within(self) -> Self:
        if self.rank_offset >= self.world_size:
            raise ValueError("rank_offset must be below world_size")
        return self


class UpdateFromDistributedBody(UpdateOptions, UpdateGroupBody):
    names: list[PrintableName] = Field(fail_fast=True)
    dtypes: list[PrintableName] = Field(fail_fast=True)
    shapes: list[Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(max_length=8)]] = Field(fail_fast=True)
    load_format: Literal["flattened_bucket"] | None = None
    notes: str | None = None  # as in a bucket's metadata

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise ValueError("names, dtypes and shapes must have one length")
        return self


class PauseGenerationBody(ModelScopedBody):
    mode: PauseMode = "abort"


class ContinueGenerationBody(ModelScopedBody):
    torch_empty_cache: bool = True


class MemoryOccupationBody(ModelScopedBody):
    tags: list[MemoryTag] = Field([])  # none means all


class AbortRequestBody(ModelScopedBody):
    rid: str = Field("", max_length=1024)
    abort_all: bool = False


class UpdateWeightVersionBody(ModelScopedBody):
    new_version: WeightVersionLabel
    abort_all_requests: bool = True


class FlushCacheBody(ModelScopedBody):
    timeout: float = 0  # a flush never has to wait


class GetWeightsByNameBody(ModelScopedBody):
    name: PrintableName
    truncate_size: int = Field(100, ge=0)


class CheckWeightsBody(ModelScopedBody):
    action: Literal["checksum", "snapshot", "reset_tensors", "compare"] = "checksum"


class RegisterWorkerBody(ModelScopedBody):
    url: str = Field(max_length=2048)
    worker_type: Literal["regular"] = "regular"
