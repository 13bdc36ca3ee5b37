"""Looks up a model on a running server, for the commands that measure it."""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from shoal.client.http_client import normalize_base_url
from shoal.configs.errors import StartupError
from shoal.ops.http_client import http_request, strip_control_characters


@dataclass(frozen=True)
class ServedModelInfo:
    """What a client needs to know about a served model to send it requests."""

    url: str
    name: str  # the name to put in requests, which may be a LoRA adapter's
    base_model: str
    max_model_len: int
    tokenizer: str  # a hub name, or a folder on the server


def find_served_model(url: str, name: str | None, api_key: str | None) -> ServedModelInfo:
    """Asks the server about the model or adapter called `name`, or about its first model if there is no name."""

    def get_json(path: str) -> Any:
        with http_request(normalize_base_url(url) + path, api_key) as reply:
            return json.load(reply)

    try:
        models = {model["id"]: model for model in get_json("/v1/models")["data"]}
        model = models.get(name or next(iter(models)))
        if not model:
            message = f"the server has no model {name!r}; it has: {', '.join(models)}"
            raise StartupError(strip_control_characters(message))
        base_model = model.get("parent", model["id"])
        tokenizer = get_json(f"/model_info?model={quote(base_model)}")["tokenizer_path"]
        return ServedModelInfo(normalize_base_url(url), model["id"], base_model, model["max_model_len"], tokenizer)
    except (KeyError, TypeError, StopIteration):
        raise StartupError(f"{url} does not answer as Shoal does") from None


def load_hf_tokenizer(source: str) -> Any:
    """Loads a transformers tokenizer from a hub name or a folder, without running remote code."""
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError):
        raise StartupError(f"there is no tokenizer here for {source!r}; name its model with --tokenizer") from None
