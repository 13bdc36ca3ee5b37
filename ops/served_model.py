"""A model on a running server, as the commands that measure it need to know it."""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from shoal.client.http_client import normalize_base_url
from shoal.configs.errors import StartupError
from shoal.ops.http_client import http_request, strip_control_characters


@dataclass(frozen=True)
class ServedModelInfo:
    url: str
    name: str  # it may be an adapter's
    base_model: str
    max_model_len: int
    tokenizer: str  # a hub name, or a folder on the server


def find_served_model(url: str, name: str | None, api_key: str | None) -> ServedModelInfo:
    def ask(path: str) -> Any:
        with http_request(normalize_base_url(url) + path, api_key) as reply:
            return json.load(reply)

    try:
        cards = {card["id"]: card for card in ask("/v1/models")["data"]}
        if not (card := cards.get(name or next(iter(cards)))):
            raise StartupError(
                strip_control_characters(f"the server has no model {name!r}; it has: {', '.join(cards)}")
            )
        base = card.get("parent", card["id"])
        tokenizer = ask(f"/model_info?model={quote(base)}")["tokenizer_path"]
        return ServedModelInfo(normalize_base_url(url), card["id"], base, card["max_model_len"], tokenizer)
    except (KeyError, TypeError, StopIteration):
        raise StartupError(f"{url} does not answer as Shoal does") from None


def load_hf_tokenizer(source: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError):
        raise StartupError(f"there is no tokenizer here for {source!r}; name its model with --tokenizer") from None
