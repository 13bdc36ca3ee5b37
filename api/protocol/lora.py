"""The bodies of the routes that load and unload adapters. They have vLLM's fields and SGLang's."""

from pydantic import Field

from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.protocol.training import PrintableName


class UnloadLoraBody(ModelScopedBody):
    lora_name: PrintableName


class LoraLoadOptions(UnloadLoraBody):
    load_inplace: bool = False
    pinned: bool | None = None  # by default, as the adapter that it replaces was
    tenants: list[str] | None = None  # that alone may use it; by default, those of the adapter that it replaces


class LoadLoraBody(LoraLoadOptions):
    lora_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
