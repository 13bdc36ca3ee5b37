"""Passes the launcher's Hugging Face token to the processes of a fleet on a cluster that was started without it.

It travels only in actor calls, and rests only in memory: the controller's backup of it is in Ray's key-value store.
A `runtime_env` or a setting would not do, since Ray logs the one and the controller saves the other.
"""

import asyncio
import os

import huggingface_hub
from huggingface_hub.errors import RepositoryNotFoundError

from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.actors.protocol.controller_api import ControllerClient
from shoal.actors.protocol.controller_client import result_or_none
from shoal.configs.settings import Settings


def find_hub_token(settings: Settings) -> str | None:
    """Returns the token that the fleet is to have, if the settings name anything on the hub.

    That is `HF_TOKEN`. The token that `hf auth login` has saved leaves this machine only if a repository needs one.
    """
    sources = [
        source
        for model in settings.models
        for source in (model.model, model.speculative or "", *model.lora_sources.values())
    ]
    repositories = [source for source in sources if "/" in source and "://" not in source and not os.path.isabs(source)]
    token = huggingface_hub.get_token()
    if token and repositories and ("HF_TOKEN" in os.environ or any(map(_needs_token, repositories))):
        return token
    return None


def _needs_token(repository: str) -> bool:
    """Returns whether the hub refuses a repository to a caller with no token, as it does a gated or private one."""
    try:
        huggingface_hub.HfApi().auth_check(repository, token=False)
    except Exception as error:  # the hub's client passes on whatever its transport raises
        return isinstance(error, RepositoryNotFoundError)
    return False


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
