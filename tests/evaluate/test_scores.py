"""Evaluation's figures, against training's log and against each document scored alone."""

import json
import math
import re
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from k3train.config.load import load
from k3train.config.trained import TrainedConfig
from k3train.data import Batch
from k3train.data.config import TASKS
from k3train.data.held_out import held_out_batch, held_out_rows, held_out_sources
from k3train.data.media.items import Item
from k3train.data.synthetic import Tasks
from k3train.errors import UserError
from k3train.evaluate import retrieval, scoring
from k3train.evaluate import trained as opening
from k3train.evaluate.images import with_shuffled_images
from k3train.evaluate.losses import HeldOut
from k3train.evaluate.trained import Trained
from k3train.launch import evaluate, export
from k3train.model.pretrained import LanguageModel
from k3train.plan.machines import H100
from k3train.train.loop import pretrain
from tests.data.corpora import numbered_store, prepared, prose, write_jsonl
from tests.support import logged, tiny

MODEL = ("model.layers=2", "model.init_std=0.2", "model.latent=32", "model.expert_width=32", "model.vocab=320")
STAGES = (
    "[{length:32,batch:256,tokens:256},{length:128,batch:256,tokens:256,synthetic:0.5,tasks:[recall],quantised:true}]"
)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Training and held-out documents. The latter are of two sources, and each fits a row of 512."""
    folder = tmp_path_factory.mktemp("texts")
    held = [{"text": prose(90 * seed, seed) + "é", "source": "$ab$"[seed % 2 :]} for seed in range(1, 6)]
    train = [prose(500, seed) for seed in range(10, 40)]
    return write_jsonl(folder / "train.jsonl", train), write_jsonl(folder / "held.jsonl", held)


@pytest.fixture(scope="module")
def run(texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    data = f"data.path={texts[0]}", f"data.held_out_path={texts[1]}", "data.tokenizer=bpe:300", "data.filters=[]"
    pretrain(tiny(f"run.dir={folder}", f"curriculum.stages={STAGES}", "eval.tokens=512", *data, *MODEL))
    return folder


@pytest.fixture(scope="module")
def trained(run):
    return Trained(load(TrainedConfig, [f"run.dir={run}", "run.device=cpu", "precision=fp64"]))


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "model"
    export.main([f"run.dir={run}", f"output={folder}", "experts=mxfp4"])
    return folder


def evaluated(folder, output, *settings):
    evaluate.main([f"run.dir={folder}", "run.device=cpu", *settings])
    return json.loads((output / "scores.json").read_text())


@pytest.mark.parametrize("step", [1, 2])
def test_the_loss_is_the_one_that_training_logged_in_a_plain_and_in_a_quantised_stage(run, step):
    scores = evaluated(run, output := run / f"evaluations/step-{step}", f"step={step}")
    found = scores["held_out"]["loss"], scores["held_out"]["bits_per_byte"]
    assert found == pytest.approx(logged(run, "val_loss", "val_bpb")[step - 1], rel=1e-6)
    assert [row["length"] for row in scores["retrieval"].get("recall", [])] == [128] * (step == 2)
    assert {file.name for file in output.glob("*.png")} == {"loss.png", *["retrieval.png"] * (step == 2)}


def test_sources_and_positions_add_up_the_losses_of_each_document_alone(trained):
    store, by_source, by_position = trained.store, {}, {}
    for start, size, source in zip(*store.split("held_out"), strict=True):
        tokens = torch.tensor(store.tokens[start : start + size + 1].astype(np.int64))
        losses = cross_entropy(LanguageModel(trained.model)(tokens[None, :-1])[0], tokens[1:], reduction="none")
        text = store.vocabulary.decode(tokens.numpy())
        by_source.setdefault(store.sources[source], []).append((size, losses.sum().item(), len(text)))
        for seen, loss in enumerate(losses.tolist(), 1):
            by_position.setdefault(seen, []).append(loss)
    text = HeldOut(trained, store, 512, 10_000)
    sources, positions = text.by_source(), text.by_position()
    assert sources.keys() == {"$ab$", "ab$"}
    for name, documents in by_source.items():
        labels, nats, size = np.sum(documents, axis=0)
        assert sources[name] == pytest.approx((labels, nats / labels, nats / math.log(2) / size), rel=1e-9)
    assert list(positions)[:3] == [range(1, 2), range(2, 3), range(3, 5)]
    assert sum(loss.tokens for loss in positions.values()) == store.held_out_tokens
    for stretch, loss in positions.items():
        losses = [x for seen in stretch for x in by_position.get(seen, [])]
        assert loss[:2] == pytest.approx((len(losses), np.mean(losses)), rel=1e-9)


def test_a_small_source_gets_its_own_sample_and_long_documents_reach_the_end_of_the_row(tmp_path):
    store = numbered_store(
        tmp_path, [9, *[50] * 100, 7, 900, 300], ["web"] * 101 + ["rare", "web", "web"], held_out=103
    )
    rows = range(held_out_rows(store, 256, 640, "sources"))
    sources = held_out_sources(store, 256, 640, rows, "sources")
    assert np.bincount(sources[sources >= 0]).tolist() == [7, 640]
    assert sorted(held_out_batch(store, 256, 640, rows, "sources").tokens[sources == 0]) == list(range(5009, 5016))
    longest = held_out_batch(store, 256, 512, range(held_out_rows(store, 256, 512, "longest")), "longest")
    assert sorted(longest.tokens.tolist()) == [list(range(start, start + 256)) for start in (5016, 5916)]


def test_a_long_row_goes_in_pieces_with_the_same_result_and_never_holds_all_its_logits(trained, monkeypatch):
    def score():
        (part,) = scoring.scored(trained, lambda rows: held_out_batch(trained.store, 512, 9999, rows), 1, 512)
        return part

    class Logits(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.shape[1:] == (320,):
                heights.add(len(result))
            return result

    whole, heights = score(), set()
    logits = LanguageModel(trained.model)(torch.tensor(whole.batch.tokens[:, whole.batch.first[0] == 0]))[0]
    assert np.array_equal(
        whole.correct[0, : len(logits)], logits.argmax(1).numpy() == whole.batch.labels[0, : len(logits)]
    )
    monkeypatch.setattr(scoring, "CPU_SEGMENT", 100)
    monkeypatch.setattr(scoring, "CPU_LOGITS", 64 * 320)
    with Logits():
        pieces = score()
    assert heights - {trained.config.hidden} == {64}
    assert np.allclose(pieces.losses, whole.losses, rtol=1e-9, atol=0)
    assert whole.correct.any()


@pytest.mark.parametrize("task", TASKS)
def test_an_answer_is_right_only_if_each_of_its_tokens_is_and_counts_at_its_depth(trained, task, monkeypatch):
    """The stand-in model knows just the answers' tokens, but for one of each answer with evidence in the first half."""
    tasks, samples = Tasks(trained.store, "held_out"), []

    def sample(*arguments):
        samples.append(tasks.sample(*arguments))
        return samples[-1]

    def score(model, batch):
        correct = torch.zeros(batch.labels.shape, dtype=torch.bool)
        for row, (_, answers, evidence) in zip(correct, samples[-len(correct) :], strict=True):
            for number, ((start, stop), place) in enumerate(zip(answers, evidence, strict=True)):
                row[start - 1 : stop - 1] = True
                row[(start - 1, stop - 2)[number % 2]] = bool(2 * place >= answers[0, 0] - 1)
        return correct.float(), correct

    monkeypatch.setattr(scoring, "_score", score)
    watched = SimpleNamespace(sample=sample, vocabulary=tasks.vocabulary)
    asked, right = retrieval.retrieval(trained, watched, task, 2048, 4 * 2048, depths=4)
    assert asked.sum() == sum(len(sample.answers) for sample in samples)
    assert asked.all() or task not in ("needles", "recall")
    assert right.tolist() == [0, 0, *asked[2:]]


def test_an_export_scores_as_its_run_does_on_the_store_or_on_documents(run, trained, exported, texts):
    output, settings = exported.with_name("model-evaluation"), ("tokens=512", "tasks=[]")
    on_store = evaluated(exported, output, f"data.path={trained.store.folder}", *settings)
    assert on_store["held_out"]["loss"] == pytest.approx(logged(run, "val_loss")[-1][0], rel=2e-3)
    documents = f"data.path={texts[0]}", f"data.held_out_path={texts[1]}", "data.filters=[]"
    assert evaluated(exported, output, *documents, *settings)["sources"] == on_store["sources"]


def test_the_corpus_that_a_run_split_for_itself_may_be_named_again(texts, tmp_path):
    data = f"data.path={texts[0]}", "data.filters=[]"
    pretrain(tiny(f"run.dir={tmp_path}", "run.stop_step=1", *data, *MODEL))
    same_split = *data, "data.held_out_tokens=200"  # another store, which holds out a part of the same text
    assert evaluated(tmp_path, tmp_path / "evaluations/step-1", *same_split)["held_out"]["tokens"]


def test_earlier_scores_are_kept_unless_they_are_the_same(run, tmp_path):
    first, *_ = (evaluated(run, tmp_path, f"output={tmp_path}", "tasks=[]", f"length={n}") for n in (16, 32, 32))
    assert [json.loads(file.read_text()) for file in tmp_path.glob("scores-*.json")] == [first]


def test_mistakes_are_named_before_anything_is_written(run, exported, texts, tmp_path):
    bare = shutil.copytree(exported, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    cases = {
        "which text its model has not seen": (exported,),
        "leave step= out": (exported, "step=1"),
        "has no tokeniser": (bare, f"data.held_out_path={texts[1]}"),
        "other tokens than the model's": (run, f"data.path={prepared(texts[0]).folder}"),
        "holds no text out": (run, f"data.path={texts[0]}", "data.held_out_tokens=0"),
        "that this run had for training": (run, f"data.path={texts[0]}", "data.filters=[]"),
        "model's own tokeniser": (run, "data.tokenizer=bpe:400"),
        "has no checkpoint": (tmp_path,),
        "lengths=64 is out of range": (run, "lengths=[64]"),
        "tasks=needle is not known": (run, "tasks=[needle]"),
        "cannot be written": (run, f"output={texts[0]}"),
    }
    for message, (folder, *settings) in cases.items():
        with pytest.raises(UserError, match=message):
            evaluated(folder, None, f"output={tmp_path / 'scores'}", *settings)
    assert not (tmp_path / "scores").exists()


def test_several_ranks_and_weights_that_do_not_fit_are_refused(run, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "this_machine", lambda _: replace(H100, memory=1000))
    with pytest.raises(UserError, match="weights need"):
        evaluated(run, None, f"output={tmp_path}")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="not torchrun"):
        evaluated(run, None)


@pytest.mark.parametrize("task", ["needles", "chains", "sums", "reorder"])
def test_numbers_stop_growing_with_the_row(trained, task):
    for length in (16_384, 65_536, 262_144):
        tokens = Tasks(trained.store, "held_out").sample(task, length, np.random.default_rng(0)).tokens
        questions = trained.tokenizer.vocabulary.decode(tokens[-100:])
        assert max(map(len, re.findall(rb"\d+", questions[questions.index(b" ") :]))) == 3


def test_untaught_tasks_and_rows_that_are_harder_as_well_as_longer_are_pointed_out(run, tmp_path, capsys):
    evaluated(run, tmp_path, f"output={tmp_path}", "tokens=128", "tasks=[recall,sums]")
    assert "Its curriculum has no sums." in capsys.readouterr().out
    for length, noted in ((128, False), (256, True)):
        evaluated(run, tmp_path, f"output={tmp_path}", "tokens=128", f"lengths=[{length}]")
        assert ("trained on rows of up to 128" in capsys.readouterr().out) == noted


def test_shuffling_gives_every_image_the_pixels_of_another_even_if_it_is_alone_in_its_row():
    grids = [(1, 2, 2), (1, 4, 2), (1, 2, 2), (2, 2, 2), (1, 2, 2)]

    def read(rows):
        pixels = (partial(np.full, (math.prod(grids[row]), 3, 14, 14), row) for row in rows)
        return Batch(*[None] * 5, [Item(i, 7, grids[row], next(pixels)) for i, row in enumerate(rows)])

    shuffled = with_shuffled_images(read, 5)
    pixels = [item.decode() for rows in ([0], [1, 2], [3, 4]) for item in shuffled(rows).items]
    assert [len(x) for x in pixels] == [math.prod(grid) for grid in grids]
    assert sorted(shown := [x.max() for x in pixels]) == list(range(5))
    assert all(other != row for row, other in enumerate(shown))
