"""`shoal.Client`."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from shoal.client.http_client import FleetHttpClient, normalize_base_url
from shoal.client.rollouts import Rollout, iter_generate_bodies, parse_rollout

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from shoal.api.protocol.training import InFlight, PauseMode
    from shoal.client.weight_pusher import WeightPusher

WeightTransport = Literal["auto", "shared_memory", "http", "gloo", "nccl"]


@dataclass(frozen=True)
class WeightUpdate:
    version: str
    transport: str
    bytes_sent: int  # by all the trainer's processes; 0 for a folder
    tensor_bytes: int  # that those stand for
    seconds: float


class Client:
    """Any thread may call it. A call that the fleet refuses raises `shoal.ClientError`."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        model: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        if urlsplit(url := normalize_base_url(url)).scheme not in ("http", "https") or not urlsplit(url).hostname:
            raise ValueError(f"{url!r} is no HTTP address")
        given = api_key or admin_key
        api_key, admin_key = api_key or os.environ.get("SHOAL_API_KEY"), admin_key or os.environ.get("SHOAL_ADMIN_KEY")
        self._user = FleetHttpClient(url, model, given or api_key or admin_key, timeout)
        self._operator = FleetHttpClient(url, model, admin_key or api_key, timeout)
        self._pusher: WeightPusher | None = None
        self._pushing = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompts: Any, **options: Any) -> list[Rollout]:
        """`n` rollouts for each prompt, in order. A prompt is a text or token ids."""
        replies = (self._user.post("/generate", **body) for body in iter_generate_bodies(prompts, options))
        return [parse_rollout(result) for reply in replies for result in reply]

    def update_weights(
        self,
        weights: Any,
        version: str | int | None = None,
        *,
        in_flight: "InFlight | None" = None,
        transport: WeightTransport = "auto",
        delta: bool = False,
        bucket_bytes: int = 256 << 20,
        group: "ProcessGroup | None" = None,
    ) -> WeightUpdate:
        """Takes a model, some of its tensors by name, or a checkpoint's folder. When it returns, every token is
        made with them. If it raises, the fleet has one whole version still.

        With DTensors, every process of `group`, by default the world, makes the call and sends its own shards.
        """
        began, terms = time.monotonic(), {"weight_version": version, "in_flight": in_flight}
        if transport not in get_args(WeightTransport):
            raise ValueError(f"transport must be one of {', '.join(get_args(WeightTransport))}, not {transport!r}")
        if bucket_bytes < 1024:
            raise ValueError("bucket_bytes must be at least 1024")
        if isinstance(weights, str | os.PathLike):
            if transport != "auto" or delta or group:
                raise ValueError("the fleet reads a folder itself, so transport, delta and group do not apply")
            reply = self._operator.post("/update_weights_from_disk", model_path=os.path.abspath(weights), **terms)
            return WeightUpdate(reply["weight_version"], "disk", 0, 0, time.monotonic() - began)
        from shoal.client.weight_pusher import WeightPusher

        with self._pushing:
            self._pusher = self._pusher or WeightPusher(self._operator)
            outcome = self._pusher.push(weights, terms, transport, delta, bucket_bytes, group)
        return WeightUpdate(*outcome, time.monotonic() - began)

    def update_adapter(
        self,
        name: str,
        adapter: Any,
        *,
        config: Any = None,
        pinned: bool | None = None,
        tenants: Sequence[str] | None = None,
        group: "ProcessGroup | None" = None,
    ) -> str:
        """Loads or replaces one, from a PEFT model, its tensors and `config`, a folder or a hub name. When it returns,
        every new request for that name gets it. Gives the id of its content.

        Only `tenants` and the operator can use it. By default it keeps the binding of the adapter that it replaces,
        and an empty list lifts that. With DTensors, every process of `group`, by default the world, makes the call.
        """
        if isinstance(tenants, str):
            raise TypeError("tenants is a list of names")
        naming: dict[str, Any] = {"lora_name": name, "load_inplace": True, "pinned": pinned}
        if tenants is not None:
            naming["tenants"] = list(tenants)
        if isinstance(adapter, str | os.PathLike):
            if config or group:
                raise ValueError("the fleet reads a folder itself, so config and group do not apply")
            source = os.path.abspath(adapter) if os.path.isdir(adapter) else os.fspath(adapter)
            return str(self._operator.post("/load_lora_adapter", lora_path=source, **naming)["adapter_id"])
        from shoal.client.lora import push_adapter

        return push_adapter(self._operator, adapter, config, naming, group)

    def unload_adapter(self, name: str) -> None:
        self._operator.post("/unload_lora_adapter", lora_name=name)

    def rollback(self, *, in_flight: "InFlight | None" = None) -> str:
        """To the version before, whose label it gives."""
        return str(self._operator.post("/rollback_weights", in_flight=in_flight)["weight_version"])

    def weight_version(self) -> str:
        return str(self._user.get("/get_weight_version")["weight_version"])

    def pause(self, mode: "PauseMode" = "abort") -> None:
        self._operator.post("/pause_generation", mode=mode)

    def resume(self) -> None:
        self._operator.post("/continue_generation")

    def abort(self, rid: str | None = None) -> None:
        """The requests of that name, or else all."""
        self._operator.post("/abort_request", rid=rid, abort_all=rid is None)

    def sleep(self, tags: Iterable[str] = ()) -> None:
        self._operator.post("/release_memory_occupation", tags=_listed(tags))

    def wake(self, tags: Iterable[str] = ()) -> None:
        self._operator.post("/resume_memory_occupation", tags=_listed(tags))

    def close(self) -> None:
        """Leaves its broadcast group, and frees its buffers and the copy that deltas are taken from."""
        with self._pushing:
            if self._pusher:
                self._pusher.close()


def _listed(tags: Iterable[str]) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags)
