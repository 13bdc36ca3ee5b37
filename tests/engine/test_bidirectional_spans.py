"""How the scheduler cuts a prompt in which some runs of tokens, such as images, attend both ways."""

from shoal.engine.request import Request, SamplingParams
from shoal.engine.sequence import Sequence
from tests.engine.test_scheduler import SchedulerHarness

SPANS = (range(6, 15), range(17, 26))


def add(harness, name, prompt=range(30), **sampling):
    seq = Sequence(Request(name, list(prompt), SamplingParams(max_tokens=1, **sampling)), max_model_len=1000)
    seq.inputs.bidirectional_spans = SPANS
    harness.scheduler.add(seq)
    return seq


def chunks_of(harness):
    """Runs a lone sequence to its end, and returns each chunk's first position and its end."""
    chunks = []
    while harness.scheduler.sequences:
        positions = harness.step().batch.positions
        chunks.append((positions[0], positions[-1] + 1))
    return chunks


def test_a_chunk_ends_before_a_span_that_it_cannot_finish():
    harness = SchedulerHarness(max_tokens=10)
    add(harness, "a")
    assert chunks_of(harness) == [(0, 6), (6, 16), (16, 26), (26, 30)]


def test_a_prefix_hit_may_end_within_a_span():
    harness = SchedulerHarness(max_tokens=10)
    add(harness, "first", [*range(15), *[0] * 15])
    harness.finish()
    add(harness, "second")
    assert chunks_of(harness)[0] == (12, 17)


def test_a_span_is_run_again_for_the_logprobs_that_one_step_has_no_rows_for():
    harness = SchedulerHarness(max_seqs=6, max_tokens=10)
    add(harness, "a", prompt_logprobs=0)
    assert chunks_of(harness) == [(0, 6), (6, 15), (12, 17), (17, 26), (23, 29), (29, 30)]


def test_a_sequence_that_waits_for_room_for_a_span_holds_no_pages():
    harness = SchedulerHarness(max_tokens=10)
    add(harness, "first", [*range(15), *[0] * 15])
    harness.finish()
    harness.add("ahead", range(100, 108))
    waiting = add(harness, "waiting")
    assert len(harness.step().batch.tokens) == 8
    assert not waiting.kv.pages
    harness.finish()
    assert harness.finished == ["first", "ahead", "waiting"]
