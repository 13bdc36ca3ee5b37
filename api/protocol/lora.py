"""The bodies of the routes that load and unload LoRA adapters. They have vLLM's fields and SGLang's."""

from pydantic import Field

from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.protocol.training import PrintableName


class UnloadLoraBody(ModelScopedBody):
    """The body of `/unload_lora_adapter`."""

    lora_name: PrintableName


class LoraLoadOptions(UnloadLoraBody):
    """The options for loading an adapter, whether from a path or from uploaded tensors."""

    load_inplace: bool = False  # replace an adapter of the same name
    pinned: bool | None = None  # keep it on the device; default: as the adapter that it replaces
    tenants: list[str] | None = None  # the only tenants that may use it; default: as the adapter that it replaces


class LoadLoraBody(LoraLoadOptions):
    """The body of `/load_lora_adapter`."""

    lora_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
