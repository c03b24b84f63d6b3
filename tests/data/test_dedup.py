import random

import numpy as np
import pytest

from k3train.data.prepare import dedup, parts
from k3train.data.prepare.shingles import similarities
from tests.data.corpora import dropped, ideographs, prepared, prose, source_code, texts, write_jsonl
from tests.data.junk import edited


def similarity(first, second):
    edges = np.cumsum([0, len(first), len(second)])
    return similarities(np.frombuffer(first + second, np.uint8), edges, np.arange(2))[0]


def verdicts(store):
    return [(row["line"], row["reason"], row["original"]) for row in dropped(store)]


@pytest.mark.parametrize("make", [prose, ideographs])
@pytest.mark.parametrize("size", [1500, 100_000])
def test_edited_copies_go_and_unrelated_documents_stay(tmp_path, monkeypatch, make, size):
    monkeypatch.setattr(parts, "SMALLEST_PART", 4 * size)
    monkeypatch.setattr(dedup, "KEYS_PER_TASK", 50)
    originals = [make(size, seed) for seed in range(10)]
    copies = [edited(text, 0.01, random.Random(0)) for text in originals]
    store = prepared(write_jsonl(tmp_path / "a.jsonl", originals + copies))
    assert texts(store) == originals
    assert verdicts(store) == [(11 + i, "near_duplicate", f"a.jsonl:{1 + i}") for i in range(10)]


def test_exact_and_rewrapped_copies(tmp_path):
    code = source_code("textwrap")
    path = write_jsonl(tmp_path / "a.jsonl", ["Hi.", code, "Hi.", "Ho.", " ".join(code.split()) + "\n", "Hi."])
    exact = [(3, "duplicate", "a.jsonl:1"), (6, "duplicate", "a.jsonl:1")]
    assert verdicts(prepared(path)) == sorted([*exact, (5, "near_duplicate", "a.jsonl:2")])
    assert verdicts(prepared(path, similarity=1)) == exact
    assert verdicts(prepared(path, deduplicate=False)) == []


def test_matches_do_not_chain(tmp_path):
    pieces = [prose(2000, seed) for seed in range(12)]
    first, middle, last = ("".join(pieces[i : i + 10]).encode() for i in range(3))
    assert min(similarity(first, middle), similarity(middle, last)) > 0.75 > similarity(first, last)
    store = prepared(write_jsonl(tmp_path / "a.jsonl", [text.decode() for text in (first, middle, last)]))
    assert verdicts(store) == [(2, "near_duplicate", "a.jsonl:1")]


def test_candidates_just_under_the_threshold_are_kept(tmp_path):
    pairs = [[prose(8400, seed) + prose(1600, 100 * side + seed) for side in (1, 2)] for seed in range(40)]
    assert all(0.69 < similarity(a.encode(), b.encode()) < 0.75 for a, b in pairs)
    assert verdicts(prepared(write_jsonl(tmp_path / "a.jsonl", [text for pair in pairs for text in pair]))) == []


def test_a_given_held_out_set_is_kept_out_of_training(tmp_path):
    held_out = [prose(5000, seed) for seed in range(3)]
    book = prose(40_000, 10) + held_out[2] + prose(40_000, 11)
    train = [held_out[0], edited(held_out[1], 0.01, random.Random(0)), book, prose(5000, 12)]
    store = prepared(
        write_jsonl(tmp_path / "a.jsonl", train), held_out_path=str(write_jsonl(tmp_path / "b.jsonl", held_out))
    )
    assert (texts(store), texts(store, "held_out")) == (train[3:], held_out)
    reasons = ["duplicate", "near_duplicate", "contains_held_out"]
    assert verdicts(store) == [(i, reason, f"b.jsonl:{i}") for i, reason in enumerate(reasons, 1)]


def test_text_inside_a_training_document_is_not_chosen_as_held_out(tmp_path):
    chapters = [prose(800, seed) for seed in range(2000)]
    store = prepared(write_jsonl(tmp_path / "a.jsonl", [*chapters, "".join(chapters[::2])]), held_out_tokens=10**6)
    held_out = {chapters.index(text) % 2 for text in texts(store, "held_out")}
    assert held_out == {1}
    assert len(texts(store)) + len(texts(store, "held_out")) == 2001


def test_excerpts_of_a_given_held_out_book_are_kept_out_of_training(tmp_path):
    chapters = [prose(3000, seed) for seed in range(6)]
    held_out = write_jsonl(tmp_path / "b.jsonl", ["".join(chapters[:5])])
    assert texts(prepared(write_jsonl(tmp_path / "a.jsonl", chapters), held_out_path=str(held_out))) == chapters[5:]


def test_a_book_whose_chapters_are_trained_on_gives_no_held_out_text(tmp_path):
    chapters = [prose(800, seed) for seed in range(400)]
    records = [*chapters, {"text": "".join(chapters), "source": "books"}]
    assert texts(prepared(write_jsonl(tmp_path / "a.jsonl", records), held_out_tokens=10**6), "held_out") == []


def test_short_copies_do_not_leak_without_deduplication(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["Yes.", "No."] * 500)
    assert texts(prepared(path, deduplicate=False, held_out_tokens=100), "held_out") == []
    given = str(write_jsonl(tmp_path / "b.jsonl", ["No."]))
    assert set(texts(prepared(path, deduplicate=False, held_out_path=given))) == {"Yes."}


def test_a_given_held_out_set_is_taken_as_it_is(tmp_path):
    held_out = [prose(5000, 0), prose(5000, 0) + "Again.", "ab" * 3000]
    given = str(write_jsonl(tmp_path / "b.jsonl", held_out))
    assert texts(prepared(write_jsonl(tmp_path / "a.jsonl", ["One."]), held_out_path=given), "held_out") == held_out
