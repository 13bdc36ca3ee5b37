"""HTTP for the commands that talk to a running server."""

import contextlib
import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import IO, Any

from prometheus_client.parser import text_string_to_metric_families

from shoal.configs.errors import StartupError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_control_characters(text: str) -> str:
    """What a server sends must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


@contextlib.contextmanager
def http_request(url: str, api_key: str | None, body: dict[str, Any] | None = None) -> Iterator[IO[bytes]]:
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body and json.dumps(body).encode(), headers)) as reply:  # type: ignore[arg-type]
            yield reply
    except urllib.error.HTTPError as error:
        try:
            cause = json.load(error)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            cause = error.reason
        raise StartupError(f"{url} answered {error.code}: {cause}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StartupError(
            f"no answer from {url}: {getattr(error, 'reason', error)}; is `shoal serve` running?"
        ) from None


def read_metric(url: str, api_key: str | None, name: str, **labels: str) -> float:
    """The sum of a server's samples that have those labels."""
    with http_request(f"{url}/metrics", api_key) as reply:
        samples = [s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())
