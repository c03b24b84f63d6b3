import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.data import Curriculum, Loader, blocks, held_out_batch, held_out_rows
from k3train.data.arrays import bounds
from k3train.data.config import Share, Stage
from k3train.errors import UserError
from tests.data.corpora import numbered_store


def uneven(count, typical, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(typical), 1.3, count).astype(int) + 2


def run(store, stages, seed=0):
    """Every stage's batches."""
    curriculum = Curriculum(stages)
    batches = Loader(store, curriculum, seed).batch
    return [
        [batches(before + step + 1, range(stage.rows)) for step in range(stage.steps)]
        for stage, before in zip(stages, curriculum.steps_before, strict=False)
    ]


def read(batches):
    return np.concatenate([batch.tokens[batch.real] for batch in batches])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "block_rows", lambda length: 16)


def test_stages_switch_at_their_token_counts():
    curriculum = Curriculum([Stage(8, 100, 32), Stage(16, 128, 64)])
    assert [curriculum.stage_index(step) for step in range(1, 7)] == [0, 0, 0, 0, 1, 1]
    assert [curriculum.tokens_through(step) for step in range(7)] == [0, 32, 64, 96, 128, 192, 256]
    assert (curriculum.steps, curriculum.tokens) == (6, 256)


@pytest.mark.parametrize(("stage", "message"), [((8, 100, 20), "batch=16"), ((0, 1, 1), "length is 0")])
def test_impossible_stages_are_refused(stage, message):
    with pytest.raises(UserError, match=message):
        Stage(*stage)


def test_labels_and_boundaries_follow_the_documents(tmp_path):
    sizes = uneven(300, 30)
    store, starts = numbered_store(tmp_path, sizes), bounds(sizes)
    for batch in run(store, [Stage(64, 8000, 256)])[0]:
        assert np.array_equal(batch.labels, np.where(batch.real, batch.tokens + 1, -100))
        assert batch.text_bytes == batch.real.sum()
        opener = np.take_along_axis(batch.tokens, batch.first, axis=1)
        assert (batch.tokens - opener == np.arange(64) - batch.first)[batch.real].all()
        document = np.searchsorted(starts, [batch.tokens, opener], side="right")
        assert (document[0] == document[1])[batch.real].all()
        assert (batch.first == batch.real.sum(axis=1, keepdims=True))[~batch.real].all()


def test_a_batch_depends_on_seed_and_step_alone(tmp_path, small_blocks):
    store, stages = numbered_store(tmp_path, uneven(400, 40)), [Stage(16, 3000, 96), Stage(128, 9000, 768)]
    in_order = [batch for batches in run(store, stages) for batch in batches]
    for step in (40, 33, 1, 20):
        for ranks in (1, 4):
            shares = np.arange(8).reshape(ranks, -1)
            parts = [Loader(store, Curriculum(stages), 0).batch(step, share) for share in shares]
            tokens, real = (np.concatenate([getattr(part, name) for part in parts]) for name in ("tokens", "real"))
            assert np.array_equal(tokens[:6], in_order[step - 1].tokens)
            assert not real[6:].any()
    assert not np.array_equal(run(store, stages, seed=1)[0][0].tokens, in_order[0].tokens)


@given(
    sizes=st.lists(st.integers(2, 20) | st.integers(2, 600), min_size=1, max_size=40),
    shapes=st.lists(st.tuples(st.integers(1, 100), st.integers(1, 4), st.integers(1, 20)), min_size=1, max_size=3),
)
def test_nothing_is_skipped_or_repeated_before_its_pool_is_used_up(tmp_path_factory, sizes, shapes):
    store = numbered_store(tmp_path_factory.mktemp("store"), sizes)
    stages = [Stage(length, length * rows * steps, length * rows) for length, rows, steps in shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "block_rows", lambda length: 16)
        batches = run(store, stages)
    counts = np.zeros(sum(sizes), int)
    pool = np.repeat(np.searchsorted(sorted(stage.length for stage in stages), sizes), sizes)
    for stage in batches:
        counts += np.bincount(read(stage), minlength=len(counts))
        assert all(np.ptp(counts[pool == key]) <= 1 for key in np.unique(pool))


def test_a_new_mixture_goes_on_where_each_source_stopped(tmp_path, small_blocks):
    sizes, sources = np.full(400, 200), np.tile(["a", "b"], 200)
    store = numbered_store(tmp_path, sizes, sources)
    stages = [
        Stage(32, 32000, 320, [Share(3, "a"), Share(1, "b")]),
        Stage(128, 76800, 1280, [Share(1, "a"), Share(3, "b")]),
    ]
    counts = np.bincount(np.concatenate([read(stage) for stage in run(store, stages)]))
    assert (counts.min(), counts.max()) == (1, 2)


def test_many_documents_are_each_read_once_an_epoch_in_a_new_order(tmp_path):
    store = numbered_store(tmp_path, np.full(40_000, 4))
    pool = Loader(store, Curriculum([Stage(8, 8, 8)]), 0).pools[0]
    epochs = [pool.read(epoch * 160_000, (epoch + 1) * 160_000)[0] for epoch in (0, 10**9)]
    assert all(np.array_equal(np.sort(starts), np.arange(0, 160_000, 4)) for starts in epochs)
    assert not np.array_equal(*epochs)


@pytest.mark.parametrize("typical", [10, 100, 1000])
def test_documents_that_fit_stay_whole_with_under_one_percent_padding(tmp_path, monkeypatch, typical):
    monkeypatch.setattr(blocks, "block_rows", lambda length: 512)
    sizes = uneven(1_000_000 // typical, typical)
    batches = run(numbered_store(tmp_path, sizes), [Stage(1024, 1600 * 1024, 32 * 1024)])[0]
    assert np.mean([batch.real for batch in batches]) > 0.99
    assert all(batch.real.any(axis=1).all() for batch in batches)
    for batch in batches:
        openers = batch.tokens[batch.real & (batch.first == np.arange(1024))]
        document = np.searchsorted(bounds(sizes), openers, side="right") - 1
        assert (openers == bounds(sizes)[document])[sizes[document] <= 1024].all()


def test_documents_that_cannot_share_a_row_are_padded_rather_than_cut(tmp_path, small_blocks):
    batches = run(numbered_store(tmp_path, np.full(500, 60)), [Stage(100, 10_000, 400)])[0]
    assert {int(count) for batch in batches for count in batch.real.sum(axis=1)} <= {0, 60}


def test_a_step_mixes_many_documents(tmp_path):
    sizes = np.full(100, 20_000)
    for batch in run(numbered_store(tmp_path, sizes), [Stage(128, 1_000_000, 4096)])[0][:20]:
        assert len(np.unique(batch.tokens[:, 0] // 20_000)) >= 16


def test_shares_are_met_in_tokens_by_source_and_length(tmp_path):
    sizes = np.concatenate([uneven(5000, 30), uneven(200, 1500, seed=1)])
    sources = np.repeat(["web", "books_en", "books_zh"], [5000, 100, 100])
    mixture = [Share(5, "web"), Share(3, "books_*", longer_than=2048), Share(2, "books_zh", up_to=2048)]
    tokens = read(run(numbered_store(tmp_path, sizes, sources), [Stage(512, 2_000_000, 51200, mixture)])[0])
    document = np.searchsorted(bounds(sizes), tokens, side="right") - 1
    web, long = sources[document] == "web", sizes[document] > 2048
    found = [web.mean(), (~web & long).mean(), ((sources[document] == "books_zh") & ~long).mean()]
    assert found == pytest.approx([0.5, 0.3, 0.2], abs=0.002)


def test_long_documents_are_upsampled(tmp_path):
    store = numbered_store(tmp_path, np.repeat([50, 500], [2000, 200]))
    short, long = run(store, [Stage(64, 128_000, 6400), Stage(1024, 512_000, 10240, upsample=4)])
    assert [(read(stage) >= 100_000).mean() for stage in (short, long)] == pytest.approx([0.5, 0.8], abs=0.005)


@pytest.mark.parametrize(
    ("share", "message"),
    [
        (Share(source="wbe"), "sources are web"),
        (Share(longer_than=4096), "No document"),
        (Share(up_to=3000), "power of two"),
    ],
)
def test_a_mixture_that_cannot_be_met_is_refused(tmp_path, share, message):
    with pytest.raises(UserError, match=message):
        Loader(numbered_store(tmp_path, [100], ["web"]), Curriculum([Stage(8, 8, 8, [share])]), 0)


@pytest.mark.parametrize("tokens", [0, 5, 3000, 10**9])
def test_held_out_text_is_the_same_at_every_length_and_never_trained_on(tmp_path, tokens):
    sizes, held_out = uneven(600, 50), np.arange(600) >= 400
    store = numbered_store(tmp_path, sizes, held_out=200)
    seen = []
    for length in (16, 1000):
        rows = held_out_rows(store, length, tokens)
        batch = held_out_batch(store, length, tokens, range(rows + 1))
        assert not batch.real[rows].any()
        seen.append(np.sort(batch.tokens[batch.real]))
    assert np.array_equal(*seen)
    assert len(np.unique(seen[0])) == min(tokens, store.held_out_tokens)
    assert np.repeat(held_out, sizes)[seen[0]].all()
    assert not np.repeat(held_out, sizes)[read(run(store, [Stage(256, 100_000, 25600)])[0])].any()
