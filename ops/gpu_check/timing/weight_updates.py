"""Times a trainer's updates of a running server, and its sleep and wake, and checks the weights after each."""

import time
from collections.abc import Callable

import safetensors.torch
import torch.multiprocessing

from shoal.client.sync_client import Client, WeightTransport
from shoal.ops.gpu_check.check import GpuCheckContext, WrongResultError
from shoal.ops.gpu_check.timing.timed_model import TimedModel

_AIM = "the aim is 1 s"
# By device, each transport and what to call it. A CPU has stand-ins for both.
_TRANSPORTS: dict[str, dict[WeightTransport, str]] = {
    "cuda": {"cuda_ipc": "CUDA IPC", "nccl": "NCCL over loopback sockets"},
    "cpu": {"cuda_ipc": "handles to shared memory", "gloo": "gloo"},
}


def time_weight_updates(url: str, model: TimedModel, context: GpuCheckContext) -> None:
    """Reports the times. Raises WrongResultError if the server's logprobs do not follow the weights.

    Each transport pushes twice: doubled weights, which also sets it up, and then the first weights again.
    """
    torch.multiprocessing.set_sharing_strategy("file_system")  # for handles to CPU tensors
    weights = safetensors.torch.load_file(model.checkpoint(context) / "model.safetensors", device=context.device)
    with Client(url) as client:

        def sample() -> list[float]:
            return client.generate([list(range(32))], max_tokens=8, seed=0, ignore_eos=True)[0].logprobs

        def push_scaled(factor: float, transport: WeightTransport) -> tuple[float, int]:
            for tensor in weights.values():
                tensor.mul_(factor)  # exact, since the factor is a power of two
            if context.device == "cuda":
                torch.cuda.synchronize()
            update = client.update_weights(weights, transport=transport)
            return update.seconds, update.tensor_bytes

        expected = sample()
        context.acquire_gpu()
        for transport, name in _TRANSPORTS[context.device].items():
            first_seconds, _ = push_scaled(2, transport)
            if sample() == expected:
                raise WrongResultError(f"an update by {name} did not change the logprobs")
            seconds, num_bytes = push_scaled(0.5, transport)
            if sample() != expected:
                raise WrongResultError(f"the first weights, pushed by {name}, gave other logprobs than at first")
            rate = f"{num_bytes / 1e9:.3g} GB in {seconds:.2f} s, {num_bytes / 1e9 / seconds:.3g} GB/s"
            context.report(f"update {model.name} by {name}: {rate} ({_AIM}); the first took {first_seconds:.2f} s")

        sleep_seconds = _seconds_of(client.sleep)
        wake_seconds = _seconds_of(client.wake)
        if sample() != expected:
            raise WrongResultError("the logprobs changed during sleep")
        context.report(f"sleep {model.name}: {sleep_seconds:.2f} s, and {wake_seconds:.2f} s to wake ({_AIM})")


def _seconds_of(work: Callable[[], None]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started
