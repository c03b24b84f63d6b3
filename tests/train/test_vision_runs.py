"""Whole runs with the tower and the prediction layer, and what export and `run.init_from` make of them."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch.nn.functional import cross_entropy

import k3train
from k3train.data import Decoder, TokenStore, held_out_batch, held_out_rows
from k3train.errors import UserError
from k3train.train import run as runs
from k3train.train.batches import stage_batches
from k3train.train.checkpoint import open_checkpoint
from k3train.train.init_from import check_initial, load_initial
from k3train.train.loop import pretrain
from k3train.train.saved_weights import saved_weights
from k3train.train.trainer import Trainer
from tests.parallel.test_images import TOWER
from tests.support import ALONE, logged, tiny
from tests.train.test_export import exported

MODEL = "model.layers=2", "model.latent=32", "model.expert_width=32"
STAGES = "curriculum.stages=[{length:64,batch:128,tokens:384},{length:128,batch:256,tokens:512,quantised:true}]"


@pytest.fixture(scope="module", autouse=True)
def no_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "usable_cores", lambda: 1)
        yield


@pytest.fixture(scope="module")
def captions(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("captions"), np.random.default_rng(0)
    with (folder / "captions.jsonl").open("w") as file:
        for number in range(200):
            pixels = generator.integers(256, size=(*generator.integers(20, 70, size=2), 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")
            print(json.dumps({"text": f"Picture {number} of noise.", "image": f"{number}.png"}), file=file)
    return folder / "captions.jsonl"


def recipe_for(captions, folder, *settings):
    data = f"data.path={captions}", "data.media.max_patches=64"
    return tiny(*data, f"run.dir={folder}", *MODEL, TOWER, "model.mtp=true", STAGES, *settings)


@pytest.fixture(scope="module")
def run(captions, tmp_path_factory):
    pretrain(recipe_for(captions, folder := tmp_path_factory.mktemp("run")))
    return folder


def weights(run):
    pieces = saved_weights(open_checkpoint(run)).pieces
    return {name: piece.read() for name, (piece,) in pieces.items()}


def test_resuming_is_exact(captions, run, tmp_path):
    for stop in (2, 3, "null"):
        pretrain(recipe_for(captions, tmp_path, f"run.stop_step={stop}"))
    names = "loss", "mtp_loss", "grad_norm", "vision_grad_norm", "val_loss"
    assert logged(tmp_path, *names) == logged(run, *names)
    assert all(all(row) for row in logged(run, *names[:4]))
    torch.testing.assert_close(weights(tmp_path), weights(run), rtol=0, atol=0)


def held_out_loss(model, store):
    """Through the exported model's own interface, a document at a time."""
    batch = held_out_batch(store, 128, 1024, range(held_out_rows(store, 128, 1024)))
    total = 0.0
    for row, start in {(row, batch.first[row, place]) for row, place in np.argwhere(batch.real)}:
        items = [item for item in batch.items if (item.row, batch.first[item.row, item.start]) == (row, start)]
        pixels, grids = Decoder(0).submit(items)() / 127.5 - 1, torch.tensor([item.grid for item in items]).view(-1, 3)
        ids, labels = (torch.tensor(x[row, batch.first[row] == start]).long() for x in (batch.tokens, batch.labels))
        total += cross_entropy(model(ids[None], torch.tensor(pixels), grids)[0], labels, reduction="sum").item()
    assert batch.items
    return total / (batch.labels >= 0).sum()


def test_an_export_after_a_quantised_stage_has_the_runs_held_out_loss(captions, run, tmp_path):
    store, (trained,) = TokenStore(open_checkpoint(run).manifest["store"]), logged(run, "val_loss")[-1]
    packed, masters = exported(run, tmp_path / "auto"), exported(run, tmp_path / "bf16", "experts=bf16")
    found, other = (held_out_loss(k3train.from_pretrained(folder), store) for folder in (packed, masters))
    assert found == pytest.approx(trained, rel=2**-9)  # the run was in fp32, and the export holds bf16
    load_initial(masters, trainer := Trainer(recipe_for(captions, tmp_path, "model.mtp=false"), ALONE, torch.float32))
    read, rows = partial(held_out_batch, store, 128, 1024), held_out_rows(store, 128, 1024)
    loss, work = trainer.score(stage_batches(trainer.recipe, 1, ALONE, read, rows))
    assert abs(found - loss / work.labels) < 2e-6 < abs(other - loss / work.labels)

    names = json.loads((packed / "model.safetensors.index.json").read_text())["weight_map"]
    assert {name.partition(".")[0] for name in names} == {"language_model", "vision_tower", "mm_projector"}
    config, tokenizer = (
        json.loads((packed / "config.json").read_text()),
        Tokenizer.from_file(f"{packed}/tokenizer.json"),
    )
    assert config["media_placeholder_token_id"] == tokenizer.token_to_id("<|media_pad|>") == store.media.markers.pad
    assert "quantization_config" in config["text_config"]
    assert json.loads((packed / "preprocessor_config.json").read_text())["media_proc_cfg"]["in_patch_limit"] == 64


@pytest.mark.parametrize("setting", ["model.attnres=false", "model.latent=null", "model.up_cap=inf"])
def test_a_model_that_the_format_cannot_hold_is_not_exported(corpus, tmp_path, setting):
    pretrain(tiny(f"data.path={corpus}", f"run.dir={tmp_path}/run", *MODEL, setting, "run.stop_step=1"))
    with pytest.raises(UserError, match=f"not a model with {setting.partition('=')[0]}"):
        exported(tmp_path / "run", tmp_path / "out")


def test_a_run_starts_from_the_parts_that_a_folder_has(run, tmp_path):
    recipe, saved = tiny(*MODEL, TOWER, "model.mtp=true", "run.seed=1"), weights(run)
    for folder in (run, exported(run, tmp_path, "experts=bf16")):
        check_initial(folder, tiny(*MODEL).model)
        check_initial(folder, recipe.model)
        load_initial(folder, trainer := Trainer(recipe, ALONE, torch.float32))
        masters = trainer.engine.masters
        same = {name for name, x in masters.items() if torch.allclose(x.flatten(), saved[name], rtol=2**-8)}
        assert same == {name for name in masters if folder == run or not name.startswith("prediction.")}
        with pytest.raises(UserError, match=r"add: model\.vision\.heads=2$"):
            check_initial(folder, tiny(*MODEL, TOWER, "model.vision.heads=3").model)


def test_a_store_with_images_needs_a_tower(run, tmp_path):
    with pytest.raises(UserError, match="no vision tower"):
        pretrain(recipe_for(open_checkpoint(run).manifest["store"], tmp_path, "model.vision.layers=0"))
