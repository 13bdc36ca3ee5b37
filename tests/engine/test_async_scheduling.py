"""What overlap promises beyond the same bits: the next step is launched first, and nothing waits for the device."""

import pytest
import torch

from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.interface.device import Room
from tests.support.harness.engines import PaddedCpuBackend, new_engine, run_requests

EVERYTHING = SamplingParams(
    max_tokens=6,
    min_tokens=4,
    top_k=9,
    top_p=0.9,
    logit_bias={3: 1.0},
    stop_token_ids=frozenset({200}),
    frequency_penalty=0.5,
    repetition_penalty=1.2,
    logprobs=2,
    prompt_logprobs=1,
)


class Blind(TritonBackend):
    """Its tensors have no values, so any attempt to read one outside `download` raises."""

    def __init__(self):
        super().__init__(torch.bfloat16, "meta", launch=lambda *_, **__: None)
        self.events = []

    def prepare(self, host, batch, static):
        self.events.append(list(host.tokens))
        super().prepare(host, batch, static)

    def download(self, tensor):
        def wait():
            self.events += ["wait"] * (tensor.dim() == 1)
            return torch.ones(tensor.shape, dtype=tensor.dtype).tolist()

        return wait

    def download_array(self, tensor):
        return torch.ones(tensor.shape, dtype=tensor.dtype).numpy


def test_each_step_is_launched_before_the_last_is_read_and_finds_its_token_on_the_device(tiny_folder):
    engine = new_engine(tiny_folder, Blind(), max_num_seqs=4)
    engine.backend.events.clear()
    outputs = run_requests(
        engine, Request("a", [5, 6], EVERYTHING), Request("b", [7], EVERYTHING), Request("c", [8], EVERYTHING)
    )
    assert [len(own) for own in outputs.values()] == [6] * 3
    decode = [-1, -2, -3, 0]  # three tokens in flight, padded to four
    assert engine.backend.events == [[5, 6, 7, 8, *[0] * 12], *[decode, "wait"] * 5, "wait"]


def test_a_request_that_reuses_an_aborted_id_gets_none_of_its_tokens(tiny_folder):
    engine, sampling = new_engine(tiny_folder, async_scheduling=True), SamplingParams(max_tokens=5)
    expected = run_requests(engine, Request("r", [2], sampling))["r"]
    engine.add_request(Request("r", [1], sampling))
    assert engine.step() == []
    engine.abort_request("r")
    assert [o.token for o in run_requests(engine, Request("r", [2], sampling))["r"]] == [o.token for o in expected]


class Measuring(PaddedCpuBackend):
    def __init__(self, room):
        super().__init__(torch.float32)
        self.room, self.steps = room, []

    def prepare(self, host, batch, static):
        self.steps.append((len(host.tokens), len(host.outputs)))

    def kv_room(self, warm_up):
        warm_up()
        self.warmup_steps = list(self.steps)
        return self.room


@pytest.mark.parametrize(("rows", "seqs", "largest"), [(100, 7, (100, 7)), (5, 40, (5, 5)), (5000, 2, (2048, 2))])
def test_the_pool_is_sized_after_a_warmup_of_the_largest_step(tiny_folder, rows, seqs, largest):
    page_bytes = 16 * 3 * 2 * 2 * 32 * 4
    backend = Measuring(Room(usual=70 * page_bytes, most=99 * page_bytes))
    engine = new_engine(tiny_folder, backend, max_num_batched_tokens=rows, max_num_seqs=seqs)
    assert max(backend.warmup_steps) == largest
    assert engine.stats().kv_pages == 70
    with pytest.raises(StartupError, match="too little memory"):
        new_engine(tiny_folder, Measuring(Room(usual=-1, most=63 * page_bytes)), max_num_seqs=2)
