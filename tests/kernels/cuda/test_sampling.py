"""The Triton sampler and scorer in the interpreter, against the reference."""

import itertools
import random

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from shoal.kernels.cuda import sampling
from shoal.kernels.cuda.runtime.launch import launch
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.kernels.reference.sampling import gumbel_noise
from tests.support.marks import long

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements

REFERENCE = ReferenceBackend(torch.float32)
GROUP = sampling.GROUP.value
LOWEST = torch.finfo(torch.float32).min

# Each is a temperature, top-k, top-p and min-p.
FILTERS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (1e-5, 0, 0.9, 0),
    (1e6, 0, 0.5, 0),
    (1, 0, 0.05, 0),
    (1.5, 0, 0.9, 0.02),
    (0.7, 20, 0.8, 0),
    (5, 65, 1, 0),
    (100, 700, 0.3, 0),
]


@pytest.fixture(autouse=True)
def seed_and_spoil_scratch(monkeypatch):
    """Fills new scratch memory with numbers that would change a result if they were read."""
    torch.manual_seed(0)
    allocate = sampling._new_scratch
    monkeypatch.setattr(sampling, "_new_scratch", lambda *arguments: allocate(*arguments).fill_(1e30))


def keys_for(rows):
    return torch.tensor([random.Random(row).getrandbits(64) - 2**63 for row in range(rows)])


def assert_reference_tokens(logits, settings):
    settings = torch.tensor(settings, dtype=torch.float32)
    keys = keys_for(len(logits))
    expected = REFERENCE.sample(logits, settings, keys)
    assert sampling.sample(launch, logits, settings, keys).tolist() == expected.tolist()


def assert_reference_scores(logits, tokens, alternatives):
    tokens = torch.as_tensor(tokens, dtype=torch.int32)
    expected = REFERENCE.compute_logprobs(logits, tokens, alternatives)
    logprobs, ids = sampling.compute_logprobs(launch, logits, tokens, alternatives)
    torch.testing.assert_close((logprobs, ids), expected)
    own = logits.gather(1, tokens.long()[:, None])[:, 0]
    assert torch.equal(own - sampling.log_normalizers(launch, logits), logprobs[:, 0])


def shaped_rows(shape, rows, size):
    """Makes rows that lie apart in memory, with NaN between them."""
    x = 3 * torch.randn(rows, size)
    shapes = {
        "normal": x,
        "tied": x.round(),
        "equal": torch.zeros_like(x),
        "rising": x.sort().values,
        "mostly forbidden": x.masked_fill(torch.rand_like(x) < 0.997, -torch.inf),
        "mostly the lowest float": x.masked_fill(torch.rand_like(x) < 0.997, LOWEST),
    }
    return torch.nn.functional.pad(shapes[shape], (3, 4), value=torch.nan)[:, 3:-4]


SHAPES = ["normal", "tied", "equal", "rising", "mostly forbidden", "mostly the lowest float"]


def test_every_mix_of_filters_picks_the_reference_token():
    mixes = list(itertools.product([0, 0.05, 1, 5], [0, 1, 40], [0, 0.5, 1], [0, 0.05, 1]))
    logits = (torch.randn(len(mixes) + 3, 340) * 3)[:, :333]
    logits[::2] = logits[::2].round()
    logits[::3, 30:] = -torch.inf
    logits[-1, 7] = torch.nan
    logits[-2, 300] = torch.inf
    logits[-3] = -torch.inf
    assert_reference_tokens(logits, mixes + mixes[-3:])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [9001, long(151_936)])
def test_rows_that_span_many_programs(shape, size):
    logits = shaped_rows(shape, len(FILTERS), size)
    assert_reference_tokens(logits, FILTERS)
    assert_reference_scores(logits[:2], [0, size - 1], 12)


@pytest.mark.parametrize("size", [1, 2, GROUP, GROUP + 1, 16 * GROUP, 16 * GROUP + 1])
def test_rows_that_end_at_or_just_after_a_boundary(size):
    logits = shaped_rows("normal", len(FILTERS), size)
    logits[:, -1] = logits.amax(1) + 0.5
    assert_reference_tokens(logits, FILTERS)
    assert_reference_scores(logits[:1], [0], min(size, 3))


@pytest.mark.parametrize("top_k", [1, 7, 64, 65, 300])
@pytest.mark.parametrize("top_p", [1, 0.6])
def test_the_last_allowed_token_can_win_and_the_next_cannot(top_k, top_p):
    """The token with the most noise is put at each side of the filters' edge, in a row that is nearly flat."""
    size = 9001
    key = keys_for(1)
    luckiest = int(gumbel_noise(int(key), torch.arange(size)).argmax())
    ranked = torch.linspace(0, -0.01, size)
    allowed = min(top_k, int((ranked[:top_k].double().softmax(0).cumsum(0) < top_p).sum()) + 1)
    others = [token for token in torch.randperm(size).tolist() if token != luckiest]
    logits = torch.empty(2, size)
    for row, rank in zip(logits, (allowed - 1, allowed), strict=True):
        row[[*others[:rank], luckiest, *others[rank:]]] = ranked
    inside, outside = sampling.sample(launch, logits, torch.tensor([[1.0, top_k, top_p, 0]] * 2), key.repeat(2))
    assert inside == luckiest
    assert logits[1, outside] >= ranked[allowed - 1]


@pytest.fixture
def groups_read(monkeypatch):
    """Lists how many groups each pass over a row reads, after the survey."""
    counts = []
    list_groups = sampling._list_groups

    def counting(listed, wanted):
        counts.append(int(wanted.handle.data.sum()))
        return list_groups(listed, wanted)

    monkeypatch.setattr(sampling, "_list_groups", counting)
    return counts


@pytest.mark.parametrize(
    ("settings", "most"), [((0, 0, 1, 0), 0), ((1, 0, 1, 0), 0.01), ((0.7, 20, 0.8, 0), 0.5), ((1, 0, 0.9, 0), 2)]
)
def test_filters_read_little_of_a_row_again(settings, most, groups_read):
    groups = 400
    assert_reference_tokens(3 * torch.randn(1, groups * GROUP), [settings])
    assert sum(groups_read) <= most * groups


def test_a_row_built_to_lose_every_race_takes_few_passes(groups_read):
    """Each token's logit takes back half of its noise, so that every race is won by its least likely token."""
    size = 3000
    logits = -gumbel_noise(int(keys_for(1)), torch.arange(size)).float()[None] / 2
    assert_reference_tokens(logits, [(1, 0, 0.1, 0)])
    assert 16 < len(groups_read) < 40


def launch_in_reverse(kernel, grid, *arguments, **options):
    """Runs the interpreter's programs from the last to the first."""
    place = interpreter_builder.set_grid_idx

    def mirrored(*index):
        place(*(size - 1 - nth for size, nth in zip(interpreter_builder.grid_dim, index, strict=True)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter_builder, "set_grid_idx", mirrored)
        launch(kernel, grid, *arguments, **options)


def test_a_row_keeps_its_bits_alone_in_a_crowd_and_in_another_order_of_programs():
    logits = shaped_rows("normal", len(FILTERS), 4500)
    settings = torch.tensor(FILTERS, dtype=torch.float32)
    keys = keys_for(len(logits))

    def results(launcher, rows):
        tokens = sampling.sample(launcher, logits[rows], settings[rows], keys[rows])
        return [tokens, *sampling.compute_logprobs(launcher, logits[rows], tokens, 3)]

    crowd = results(launch_in_reverse, slice(None))
    alone = zip(*(results(launch, [row]) for row in range(len(logits))), strict=True)
    for together, parts in zip(crowd, alone, strict=True):
        assert torch.equal(together, torch.cat(parts))


def test_scores_of_a_row_with_fewer_finite_logits_than_alternatives():
    assert_reference_scores(torch.tensor([[-torch.inf, 1, -torch.inf, 1, -torch.inf]]), [2], 5)


def test_alternatives_can_be_none_or_the_whole_vocabulary():
    logits = torch.randn(1, GROUP + 9).round()
    logits[:, ::3] = -torch.inf
    assert_reference_scores(logits, [1], 0)
    assert_reference_scores(logits, [1], logits.shape[1])


def test_a_row_with_no_finite_maximum_has_no_token_and_nan_scores():
    logits = torch.randn(3, 4500)
    logits[0, 4499] = torch.nan
    logits[1, 2048] = torch.inf
    logits[2] = -torch.inf
    for settings in FILTERS[0], FILTERS[-1]:
        assert sampling.sample(launch, logits, torch.tensor([settings] * 3).float(), keys_for(3)).tolist() == [-1] * 3
    tokens = torch.zeros(3, dtype=torch.int32)
    logprobs, ids = sampling.compute_logprobs(launch, logits, tokens, 4)
    assert logprobs.isnan().all()
    assert torch.equal(ids, REFERENCE.compute_logprobs(logits, tokens, 4)[1])


def test_no_rows_need_no_launch():
    logits = torch.empty(0, 50)
    assert sampling.sample(None, logits, torch.empty(0, 4), keys_for(0)).shape == (0,)
    assert sampling.compute_logprobs(None, logits, torch.empty(0, dtype=torch.int32), 2)[0].shape == (0, 3)
