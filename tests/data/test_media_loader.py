"""Rows with images and clips: no item is cut, nothing is lost, and each item stands where its placeholders do."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3train.data import (
    Curriculum,
    Decoder,
    Loader,
    TokenStore,
    blocks,
    held_out_batch,
    held_out_rows,
    shortages,
    store,
    supply,
)
from k3train.data.arrays import bounds, ranges
from k3train.data.config import DataConfig, MediaConfig, Stage
from k3train.data.media.items import ITEMS_SCHEMA
from k3train.data.prepare.build import build, plan
from k3train.data.prepare.media import rendered
from k3train.errors import UserError
from tests.data.corpora import numbered_store


def numbered_media(folder, documents, held_out=0):
    """Each token is its own position. A document lists its stretches of text, and its items as negative sizes."""
    stretches = np.array([size for document in documents for size in (1, *document)])
    starts, sizes = bounds(abs(stretches))[:-1][stretches < 0], -stretches[stretches < 0]
    text = numbered_store(folder, [1 + sum(map(abs, document)) for document in documents], held_out=held_out)
    picture = {"files": [], "is_h264": False, "frames": 1, "height": 28}
    rows = [
        {"start": start, "size": size, "offset": start, "width": 28 * (size - 3), **picture}
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
    ]
    store.write_table(folder / store.ITEMS, pa.Table.from_pylist(rows, ITEMS_SCHEMA))
    (folder / store.PICTURES).touch()
    markers = dict.fromkeys(["begin", "content", "pad", "end"], -1)
    (folder / store.MANIFEST).write_text(json.dumps(text.manifest | {"version": 2, "markers": markers}))
    return TokenStore(folder)


def random_documents(count, largest, seed):
    rng = np.random.default_rng(seed)
    return [
        [int(rng.choice([rng.integers(1, 30), -rng.integers(4, largest + 1)])) for _ in range(rng.integers(1, 9))]
        for _ in range(count)
    ]


def read(numbered, batch):
    """The positions in the batch, once it is seen to hold only whole items, in their places."""
    media, tokens = numbered.media, batch.tokens[batch.real]
    sizes = dict(zip(media.starts.tolist(), media.sizes.tolist(), strict=True))
    for item in batch.items:
        start, row = item.decode.offset, slice(item.start - 2, item.start + item.tokens + 1)
        assert batch.tokens[item.row, row].tolist() == list(range(start, start + sizes[start]))
        assert len(set(batch.first[item.row, row].tolist())) == 1
    assert np.isin(tokens, ranges(media.starts, media.sizes)).sum() == sum(item.tokens + 3 for item in batch.items)
    return tokens


def check_nothing_is_lost(numbered, stages, seed):
    loader = Loader(numbered, Curriculum(stages), seed)
    steps = range(1, loader.curriculum.steps + 1)
    batches = [loader.batch(step, range(stages[loader.curriculum.stage_index(step)].rows)) for step in steps]
    seen = np.concatenate([read(numbered, batch) for batch in batches])
    expected = [np.zeros(0, np.int64)]
    for pool, place in zip(loader.pools, loader.origin_after(steps[-1]).places, strict=True):
        starts, sizes = pool.read(0, place)
        starts, stops = numbered.media.cut_before(np.stack([starts, starts + sizes]))
        expected.append(ranges(starts, stops - starts))
    assert np.array_equal(np.sort(seen), np.sort(np.concatenate(expected)))
    return batches


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(4, 100), st.integers(1, 6), st.integers(1, 5))
def test_no_item_is_cut_and_nothing_is_lost(seed, largest, rows, steps):
    with tempfile.TemporaryDirectory() as folder:
        numbered = numbered_media(Path(folder), [[-4, 9], *random_documents(30, largest, seed)])
        stages = [Stage(length, steps * rows * length, rows * length) for length in (40, 100, 300)]
        check_nothing_is_lost(numbered, stages, seed)


def test_blocks_past_the_filled_ones_lose_nothing_and_stand_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(blocks, "block_rows", lambda _: 128)
    numbered = numbered_media(tmp_path, random_documents(900, 60, 0))
    stages = [Stage(100, 30 * 12_800, 12_800)]
    batches = check_nothing_is_lost(numbered, stages, 0)
    assert np.mean([batch.real for batch in batches]) > 0.75
    assert np.array_equal(Loader(numbered, Curriculum(stages), 0).batch(25, [7]).tokens[0], batches[24].tokens[7])
    assert not capsys.readouterr().err


def test_items_that_cannot_share_a_row_pad_no_more_than_they_must(tmp_path):
    numbered = numbered_media(tmp_path, [[-520], [-250], [-40]] * 50)
    batch = Loader(numbered, Curriculum([Stage(1024, 1 << 18, 1 << 18)]), 0).batch(1, range(256))
    assert batch.real.mean() > 0.95 * 813 / 1024


def test_a_block_that_cannot_hold_its_items_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(blocks, "block_rows", lambda _: 32)
    monkeypatch.setattr(blocks, "DEVIATIONS", -20)
    numbered = numbered_media(tmp_path, random_documents(300, 90, 0))
    read(numbered, Loader(numbered, Curriculum([Stage(100, 30 * 3200, 3200)]), 0).batch(20, range(32)))
    assert "found no room" in capsys.readouterr().err


def test_a_large_item_waits_for_rows_that_hold_it(tmp_path):
    numbered = numbered_media(tmp_path, [[-10, 5], [-90, 5]])
    loader = Loader(numbered, Curriculum([Stage(50, 400, 400), Stage(100, 800, 800)]), 0)
    assert [{item.tokens for item in loader.batch(step, range(8)).items} for step in (1, 2)] == [{7}, {7, 87}]
    assert any("Stage 1 does not read 96 positions" in note for note in shortages(supply(loader)))
    with pytest.raises(UserError, match=r"takes 90 positions.*media\.max_patches"):
        Loader(numbered, Curriculum([Stage(50, 400, 400)]), 0)


@pytest.mark.parametrize("choice", ["even", "sources", "longest"])
def test_held_out_rows_keep_items_whole(tmp_path, choice):
    numbered = numbered_media(tmp_path, random_documents(80, 70, 0), held_out=60)
    batch = held_out_batch(numbered, 64, 3000, range(held_out_rows(numbered, 64, 3000, choice)), choice)
    seen = read(numbered, batch)
    assert len(batch.items) > 10
    assert len(set(seen.tolist())) == len(seen)
    assert seen.min() >= numbered.train_tokens


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rendered")
    build(plan(DataConfig(media=MediaConfig(rendered=True)), 200_000), folder)
    return TokenStore(folder)


def test_the_rendered_corpus_can_be_read_from_its_pixels(drawn):
    """Through worker processes, in training and held-out rows. A clip's last frame shows all its text."""
    glyphs = {rendered.draw(bytes([code]), 1): code for code in range(32, 127)}
    assert len(glyphs) == 95
    loader, decoder = Loader(drawn, Curriculum([Stage(256, 4096, 4096)]), 0), Decoder(1)
    for batch in (loader.batch(1, range(16)), held_out_batch(drawn, 256, 1000, range(2))):
        patches = decoder.submit(batch.items)()
        assert (batch.labels[batch.real] == -100).sum() == sum(item.tokens for item in batch.items) > 0
        assert drawn.media.markers.pad not in batch.labels
        for item, stop in zip(batch.items, np.cumsum([item.patches for item in batch.items]), strict=True):
            _, rows, columns = item.grid
            ink = patches[stop - rows * columns : stop, 0].reshape(-1, 2, columns, 14, 14).swapaxes(1, 2) == 0
            text = [glyphs[b"P4 14 28\n" + np.packbits(cell, axis=1).tobytes()] for cell in ink.reshape(-1, 28, 14)]
            assert batch.labels[item.row, item.start + item.tokens :][: len(text)].tolist() == text
    assert {item.grid[0] for item in loader.batch(1, range(16)).items} == {1, 2, 3, 4}
    decoder.close()


def test_synthetic_tasks_are_written_into_text_without_media(drawn):
    batch = Loader(drawn, Curriculum([Stage(512, 4096, 4096, synthetic=1)]), 0).batch(1, range(8))
    assert not batch.items
    assert batch.tokens.max() <= drawn.end_of_text
