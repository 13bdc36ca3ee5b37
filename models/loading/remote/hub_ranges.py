"""Reads parts of a file on the Hugging Face hub, whose own client downloads only whole files."""

import time
from http import HTTPStatus
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from shoal.configs.errors import StartupError
from shoal.models.loading.hub import hub_errors
from shoal.models.loading.hub_releases import known_options, stream_get

_RETRY_DELAYS_SECONDS = (0.0, 0.5, 2.0, 8.0, 20.0)


class RangesUnsupportedError(StartupError):
    """The server, such as a proxy of the hub, sends only whole files."""


class HubRangeReader:
    """Reads byte ranges of one file of one commit. Several threads may share it.

    The hub redirects to a signed address, which is kept until it fails, since the hub limits how often it is asked.
    """

    def __init__(self, model: str, commit: str, name: str) -> None:
        self._model = model
        self._commit = commit
        self._name = name
        self._location: str | None = None

    def read(self, span: range) -> bytes:
        """Returns those bytes of the file. It tries several times, and then raises StartupError."""
        for delay in _RETRY_DELAYS_SECONDS:
            with hub_errors(self._model, self._commit):
                location = self._location = self._location or self._resolve()
            try:
                return self._get(location, span)
            except RangesUnsupportedError:
                raise
            except Exception as error:  # the hub's client passes on whatever its transport raises
                # The transport's own message may have the signed address.
                cause = str(error) if isinstance(error, StartupError) else type(error).__name__
            self._location = None
            time.sleep(delay)
        raise StartupError(f"fetching {self._name} of {self._model} from Hugging Face failed: {cause}")

    def _resolve(self) -> str:
        """Returns the address of the file's content."""
        url = huggingface_hub.hf_hub_url(self._model, self._name, revision=self._commit)
        retrying = known_options(huggingface_hub.get_hf_file_metadata, retry_on_errors=True)
        # Without this header, the client asks for a description in Xet's terms, and gets no redirect.
        metadata = huggingface_hub.get_hf_file_metadata(url, headers={"Accept": "*/*"}, **retrying)
        return metadata.location

    def _get(self, location: str, span: range) -> bytes:
        is_hub = urlsplit(location).netloc == urlsplit(constants.ENDPOINT).netloc
        headers = build_hf_headers(token=None if is_hub else False)  # no other host may see the token
        headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        with stream_get(location, headers, constants.HF_HUB_DOWNLOAD_TIMEOUT) as (reply, body):
            if reply.status_code == HTTPStatus.OK:
                raise RangesUnsupportedError(f"{constants.ENDPOINT} does not send parts of {self._name}")
            if reply.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise StartupError(f"status {reply.status_code}")
            data = b"".join(body)
        if len(data) != len(span) or not reply.headers.get("Content-Range", "").startswith(f"bytes {span.start}-"):
            raise StartupError("it sent other bytes than were asked for")
        return data
