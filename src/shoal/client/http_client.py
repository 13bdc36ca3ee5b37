"""HTTP to a fleet."""

import contextlib
import http.client
import json
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode, urlsplit

Json = dict[str, Any]


class ClientError(RuntimeError):
    """The fleet refused a call, or gave no answer. `status` is HTTP's, or None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def normalize_base_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


@dataclass(frozen=True)
class FleetHttpClient:
    url: str
    model: str | None
    key: str | None = field(repr=False)
    timeout: float | None

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def encode_body(self, fields: Json) -> bytes:
        return json.dumps(fields | {"model": self.model}, default=_plain).encode()

    def post(self, path: str, **fields: Any) -> Any:
        return self._call("POST", path, self.encode_body(fields), "application/json")

    def get(self, path: str) -> Any:
        return self._call("GET", self._with_query(path, {}), None, "application/json")

    def upload(self, path: str, data: memoryview, **fields: Any) -> Any:
        return self._call("POST", self._with_query(path, fields), data, "application/octet-stream")

    def decode_response(self, status: int, data: bytes) -> Any:
        try:
            content = json.loads(data)
            if status == 200:
                return content
            cause = content["error"]["message"]
        except (ValueError, LookupError, TypeError):
            cause = f"{self.url} answered {status}, and not as Shoal does"
        raise ClientError(cause, status)

    def make_connection_error(self, error: Exception) -> ClientError:
        return ClientError(f"no answer from {self.url}: {str(error) or type(error).__name__}")

    def _with_query(self, path: str, fields: Json) -> str:
        """A list repeats its key, and an empty one is an empty value."""
        given = {key: value for key, value in (fields | {"model": self.model}).items() if value is not None}
        query = urlencode({key: "" if value == [] else value for key, value in given.items()}, doseq=True)
        return f"{path}?{query}"

    def _call(self, method: str, path: str, body: bytes | memoryview | None, kind: str) -> Any:
        parts = urlsplit(self.url)
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        try:
            with contextlib.closing(connect(parts.netloc, timeout=self.timeout)) as connection:
                connection.request(method, parts.path + path, body, self.headers() | {"Content-Type": kind})
                reply = connection.getresponse()
                return self.decode_response(reply.status, reply.read())
        except (OSError, http.client.HTTPException) as error:
            raise self.make_connection_error(error) from None


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as arrays and tensors have
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return value.tolist()
