"""Passes the launcher's Hugging Face token to the processes of a fleet on a cluster that was started without it.

It travels only in actor calls, and rests only in memory: the controller's backup of it is in Ray's key-value store.
A `runtime_env` or a setting would not do, since Ray logs the one and the controller saves the other.
"""

import asyncio
import os

import huggingface_hub

from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.actors.protocol.controller_api import ControllerClient
from shoal.actors.protocol.controller_client import result_or_none
from shoal.configs.settings import Settings


def find_hub_token(settings: Settings) -> str | None:
    """Returns this process's token, if it has one and the settings name anything on the hub."""
    sources = [
        source
        for model in settings.models
        for source in (model.model, model.speculative or "", *model.lora_sources.values())
    ]
    names_hub = any("/" in source and "://" not in source and not os.path.isabs(source) for source in sources)
    return huggingface_hub.get_token() if names_hub else None


async def fetch_hub_token(controller: ControllerClient) -> str:
    """Returns the fleet's token, or "" if it has none. It waits for a controller that is restarting."""
    while True:
        token = await result_or_none(controller.get_hub_token.remote())
        if token is not None:
            return token
        await asyncio.sleep(HEARTBEAT_SECONDS)


def use_hub_token(token: str) -> None:
    """Has this process use the fleet's token from now on. With "", it keeps any that its node has."""
    if token:
        os.environ["HF_TOKEN"] = token
