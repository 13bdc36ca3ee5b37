"""`shoal.Client`, with which a trainer generates rollouts and updates a fleet's weights and LoRA adapters."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from shoal.client.http_client import FleetHttpClient, normalize_base_url
from shoal.client.rollouts import Rollout, RolloutBatch

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from shoal.api.protocol.training import InFlight, PauseMode
    from shoal.client.weight_pusher import WeightPusher

WeightTransport = Literal["auto", "direct", "shared_memory", "http", "gloo", "nccl", "cuda_ipc"]


@dataclass(frozen=True)
class WeightUpdate:
    """The result of a committed weight update."""

    version: str  # the label of the new weights
    transport: str  # "direct", "shared_memory", "http", "gloo", "nccl", "cuda_ipc" or "disk"
    bytes_sent: int  # by all the trainer's processes; 0 for a folder
    tensor_bytes: int  # the size of the tensors that were sent, before delta encoding
    seconds: float


class Client:
    """Calls a running fleet. It is thread-safe, and a call that the fleet refuses raises `shoal.ClientError`."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        model: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Keys that are not given come from $SHOAL_API_KEY and $SHOAL_ADMIN_KEY. `timeout` is in seconds."""
        url = normalize_base_url(url)
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"{url!r} is no HTTP address")
        explicit_key = api_key or admin_key
        api_key = api_key or os.environ.get("SHOAL_API_KEY")
        admin_key = admin_key or os.environ.get("SHOAL_ADMIN_KEY")
        inference_http = FleetHttpClient(url, model, explicit_key or api_key or admin_key, timeout)
        self.__setstate__((inference_http, FleetHttpClient(url, model, admin_key or api_key, timeout)))

    def __getstate__(self) -> tuple[FleetHttpClient, FleetHttpClient]:
        """Pickles the address and the keys. A copy has its own buffers and broadcast group, once it needs them."""
        return self._inference_http, self._admin_http

    def __setstate__(self, state: tuple[FleetHttpClient, FleetHttpClient]) -> None:
        self._inference_http, self._admin_http = state
        self._pusher: WeightPusher | None = None
        self._push_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompts: Any, **options: Any) -> list[Rollout]:
        """Returns `n` rollouts for each prompt, in order. A prompt is a text or token ids."""
        return self._run_batch(RolloutBatch.from_prompts(prompts, options))

    def chat(self, messages: Any, **options: Any) -> list[Rollout]:
        """Returns `n` rollouts for a list of messages, or for each of several, under the model's chat template."""
        return self._run_batch(RolloutBatch.from_chats(messages, options))

    def _run_batch(self, batch: RolloutBatch) -> list[Rollout]:
        replies = (self._inference_http.post("/generate", **body) for body in batch.iter_bodies())
        return [batch.parse(result) for reply in replies for result in reply]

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
        """Updates the fleet's weights from a model, some of its tensors by name, or a checkpoint's folder.

        Once it returns, every token is generated with the new weights. If it raises, the fleet still has one whole
        version. With DTensors, every process of `group` (by default the world) makes the call and sends its own shards.

        `in_flight` says what running requests do: "recompute" their KV cache, "keep" it, "finish" first, or "abort".
        The default is "keep" during an in-place pause, and otherwise "recompute".
        """
        started_at = time.monotonic()
        update_options = {"weight_version": version, "in_flight": in_flight}
        if transport not in get_args(WeightTransport):
            raise ValueError(f"transport must be one of {', '.join(get_args(WeightTransport))}, not {transport!r}")
        if bucket_bytes < 1024:
            raise ValueError("bucket_bytes must be at least 1024")
        if delta and transport == "cuda_ipc":
            raise ValueError("with cuda_ipc the fleet reads the tensors in place, so delta does not apply")
        if isinstance(weights, str | os.PathLike):
            if transport != "auto" or delta or group:
                raise ValueError("the fleet reads a folder itself, so transport, delta and group do not apply")
            reply = self._admin_http.post(
                "/update_weights_from_disk", model_path=os.path.abspath(weights), **update_options
            )
            return WeightUpdate(reply["weight_version"], "disk", 0, 0, time.monotonic() - started_at)
        from shoal.client.weight_pusher import WeightPusher

        with self._push_lock:
            self._pusher = self._pusher or WeightPusher(self._admin_http)
            outcome = self._pusher.push(weights, update_options, transport, delta, bucket_bytes, group)
        return WeightUpdate(*outcome, time.monotonic() - started_at)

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
        """Loads or replaces a LoRA adapter, and returns the id of its content.

        `adapter` is a PEFT model, its tensors (with `config`), a folder or a hub name. Once this returns, every new
        request for `name` gets the new adapter.

        Only `tenants` and the operator can use it. By default it keeps the binding of the adapter that it replaces, and
        an empty list lifts that. With DTensors, every process of `group` (by default the world) makes the call.
        """
        if isinstance(tenants, str):
            raise TypeError("tenants is a list of names")
        load_options: dict[str, Any] = {"lora_name": name, "load_inplace": True, "pinned": pinned}
        if tenants is not None:
            load_options["tenants"] = list(tenants)
        if isinstance(adapter, str | os.PathLike):
            if config or group:
                raise ValueError("the fleet reads a folder itself, so config and group do not apply")
            source = os.path.abspath(adapter) if os.path.isdir(adapter) else os.fspath(adapter)
            return str(self._admin_http.post("/load_lora_adapter", lora_path=source, **load_options)["adapter_id"])
        from shoal.client.lora import push_adapter

        return push_adapter(self._admin_http, adapter, config, load_options, group)

    def unload_adapter(self, name: str) -> None:
        """Unloads a LoRA adapter."""
        self._admin_http.post("/unload_lora_adapter", lora_name=name)

    def rollback(self, *, in_flight: "InFlight | None" = None) -> str:
        """Restores the previous version of the weights, and returns its label."""
        return str(self._admin_http.post("/rollback_weights", in_flight=in_flight)["weight_version"])

    def wait_until_durable(self) -> str:
        """Waits until the current weights would outlive every replica's node, and returns their label."""
        return str(self._admin_http.post("/wait_until_durable")["weight_version"])

    def weight_version(self) -> str:
        """Returns the label of the weights that the fleet serves."""
        return str(self._inference_http.get("/get_weight_version")["weight_version"])

    def pause(self, mode: "PauseMode" = "abort") -> None:
        """Pauses generation until `resume`. `mode` says what becomes of the requests in flight."""
        self._admin_http.post("/pause_generation", mode=mode)

    def resume(self) -> None:
        """Continues generation after `pause`."""
        self._admin_http.post("/continue_generation")

    def abort(self, rid: str | None = None) -> None:
        """Aborts the requests with that `rid`, or all requests if it is None."""
        self._admin_http.post("/abort_request", rid=rid, abort_all=rid is None)

    def sleep(self, tags: Iterable[str] = ()) -> None:
        """Releases the device memory that the tags name, or all of it if there are none."""
        self._admin_http.post("/release_memory_occupation", tags=_as_list(tags))

    def wake(self, tags: Iterable[str] = ()) -> None:
        """Takes back the device memory that the tags name, or all of it if there are none."""
        self._admin_http.post("/resume_memory_occupation", tags=_as_list(tags))

    def close(self) -> None:
        """Leaves the broadcast group, and frees the buffers and the copy of the weights that deltas are taken from."""
        with self._push_lock:
            if self._pusher:
                self._pusher.close()


def _as_list(tags: Iterable[str]) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags)
