"""Each task is solved here from its decoded text alone, as a model would have to."""

import re
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from k3train.data import Curriculum, Loader, TokenStore, shortages, supply
from k3train.data.config import TASKS, Share, Stage
from k3train.data.synthetic import Tasks
from k3train.errors import UserError
from tests.data.corpora import numbered_store, prepared, prose, write_jsonl

DEFAULT = Stage(128, 1, 128).tasks


@pytest.fixture(scope="module", params=["bytes", "bpe:600"])
def store(request, tmp_path_factory):
    path = write_jsonl(tmp_path_factory.mktemp("tasks") / "a.jsonl", [prose(5000, seed) for seed in range(100)])
    return prepared(path, tokenizer=request.param, held_out_tokens=10_000)


def solve(task, text):
    """The answers to the text's questions, with None where the evidence is missing."""
    if task == "needles":
        codes = dict(re.findall(r"\[code (\d+) is (\d+)\]", text))
        return [codes.get(key) for key in re.findall(r"\[code (\d+)\?", text)]
    if task == "sums":
        totals = Counter()
        for box, amount in re.findall(r"\[box (\d+) gets (\d)\]", text):
            totals[box] += int(amount)
        return [str(totals[box]) for box in re.findall(r"\[box (\d+)\?", text)]
    if task == "chains":
        links, ends = dict(re.findall(r"\[(\d+) to (\d+)\]", text)), re.findall(r"\[(\d+) ends at\?", text)
        for _ in range(4):
            ends = [links.get(end, end) for end in ends]
        return ends
    fields = re.split(r"\n\[part (\d+)\]\n", text.rpartition("\n[order?")[0])[1:]
    parts = dict(zip(fields[::2], fields[1::2], strict=True))
    joins = [(a, b) for a in parts for b in parts if a != b and parts[a][-40:] in parts[b][:400]]
    order, following = sorted(set(parts) - {b for _, b in joins}), dict(joins)
    while order and order[-1] in following and len(order) < len(parts):
        order.append(following[order[-1]])
    return [" ".join(order)]


@pytest.mark.parametrize("length", [2048, 100_000])
@pytest.mark.parametrize("task", DEFAULT)
def test_the_whole_row_solves_a_task_and_no_half_of_it_does(store, task, length):
    decode = store.vocabulary.decode
    for seed in range(3):
        tokens, spans, _ = Tasks(store).sample(task, length, np.random.default_rng(seed))
        answers = [decode(tokens[start:stop]).decode().strip() for start, stop in spans]
        assert solve(task, decode(tokens).decode()) == answers
        questions = tokens[spans[0, 0] - 20 :]
        body = spans[0, 0] - 20
        for start in (0, body // 4, body // 2):
            local = np.concatenate([tokens[start : start + body // 2], questions])
            assert solve(task, decode(local).decode()) != answers


@pytest.mark.parametrize("split", ["train", "held_out"])
@pytest.mark.parametrize("length", [128, 2048, 100_000])
def test_each_recall_is_asked_for_the_first_time_and_answered_by_one_note(store, split, length):
    decode, counts = store.vocabulary.decode, set()
    for seed in range(16):
        tokens, spans, _ = Tasks(store, split).sample("recall", length, np.random.default_rng(seed))
        notes = re.findall(r"\[([A-Z]{3})( [a-z]{3})\]", decode(tokens[: spans[0, 0]]).decode())
        asked = [(decode(tokens[a - 3 : a]).decode(), decode(tokens[a:b]).decode()) for a, b in spans]
        assert sorted(asked) == sorted(note for note, times in Counter(notes).items() if times == 1)
        assert len(dict(notes)) == len(set(notes))
        assert (len(notes) > len(asked)) == (split == "train" and length >= 512)  # an opening quiz
        counts.add(len(asked))
    assert counts == {min(length // 32, 256)} if split == "held_out" else len(counts) > 2


@pytest.mark.parametrize("task", ["needles", "chains", "sums", "recall"])
def test_the_evidence_starts_at_the_first_note_that_an_answer_needs(store, task):
    tokens, spans, evidence = Tasks(store, "held_out").sample(task, 4096, np.random.default_rng(0))
    text = [store.vocabulary.decode(tokens[i : i + 1]).decode() for i in range(len(tokens))]
    body = "".join(text[: spans[0, 0]])
    for (start, _), place in zip(spans, evidence, strict=True):
        needed = re.findall(r"\d+|[A-Z]{3}", "".join(text[:start]).rpartition("[")[2])
        for _ in range(3 * (task == "chains")):
            needed += [end for key, end in re.findall(r"\[(\d+) to (\d+)\]", body) if key == needed[-1]]
        first = re.search(rf"\n\[(code |box )?({'|'.join(needed)}) ", body).start()
        assert len("".join(text[:place])) == first


def test_runs_that_began_on_the_first_release_read_the_same_tasks():
    tasks = Tasks(TokenStore(Path(__file__).parent / "stores" / "version-1"))
    rows = [tasks.sample(task, length, np.random.default_rng(0)).tokens for task in DEFAULT for length in (128, 5000)]
    assert zlib.crc32(np.concatenate(rows)) == 3380548142


@pytest.mark.parametrize("length", [128, 129, 777, 1 << 20])
def test_a_synthetic_row_is_one_full_document(store, length):
    stage = Stage(length, 1, 5 * length, synthetic=1, tasks=list(TASKS))
    batch = Loader(store, Curriculum([stage]), 0).batch(1, range(5))
    assert batch.real.all()
    assert not batch.first.any()
    assert np.array_equal(batch.tokens[:, 1:], batch.labels[:, :-1])
    assert np.argwhere(batch.labels == store.end_of_text).tolist() == [[row, length - 1] for row in range(5)]


def test_synthetic_rows_take_their_share_and_leave_the_real_text_as_it_is(store):
    def rows(stage):
        loader = Loader(store, Curriculum([stage]), 0)
        return [store.vocabulary.decode(loader.batch(step, [0]).tokens[0]) for step in range(1, stage.steps + 1)]

    mixed = rows(Stage(256, 40 * 256, 256, synthetic=0.25))
    assert [row for row in mixed if b"?" not in row] == rows(Stage(256, 30 * 256, 256))
    assert mixed == rows(Stage(256, 40 * 256, 256, synthetic=0.25))
    assert len(set(mixed)) == 40


def test_a_stage_too_short_for_tasks_is_refused():
    with pytest.raises(UserError, match="128 or more"):
        Stage(64, 64, 64, synthetic=0.5)


def test_the_supply_report_foretells_repeats_and_a_lack_of_long_documents(tmp_path):
    store = numbered_store(tmp_path, np.repeat([100, 2000], [900, 5]), np.repeat(["web", "books"], [900, 5]))
    stages = [
        Stage(200, 50_000, 1000),
        Stage(2000, 200_000, 2000, [Share(1, "web"), Share(1, "books")], synthetic=0.5),
        Stage(8000, 8000, 8000, [Share(1, "web")]),
    ]
    rows = supply(Loader(store, Curriculum(stages), 0))
    assert [row[2:7] for row in rows if row.stage == 2] == [
        ("books", 50_000, 10_000, pytest.approx(5.5), 1),
        ("web", 50_000, 90_000, pytest.approx(95 / 90), 0),
        ("synthetic", 100_000, 100_000, 1, 1),
    ]
    repeats, too_short = shortages(rows)
    assert "stage 2, parts of books" in repeats
    assert "0% of stage 3" in too_short
