"""Exporting to the released format, and starting a run from such a folder or from another run."""

import errno
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

import k3train
from k3train.config.load import load_recipe
from k3train.data import TokenStore
from k3train.errors import UserError
from k3train.launch.export import main
from k3train.model import mxfp4
from k3train.model.counts import count
from k3train.model.pretrained import LanguageModel, released_config, released_weights
from k3train.model.released import write_config
from k3train.model.stored import Piece, Stored
from k3train.train.checkpoint import open_checkpoint
from k3train.train.export import write_weights
from k3train.train.init_from import check_initial, load_initial
from k3train.train.loop import pretrain
from k3train.train.saved_tokenizer import released_tokenizer
from k3train.train.saved_weights import saved_recipe, saved_weights
from k3train.train.setup import prepared
from k3train.train.trainer import Trainer
from tests.ranks import on_ranks
from tests.support import ALONE, ROOT, tiny

GOLDEN = ROOT / "tests/model/golden"
# Three heads, so that shards cut through them; keys and values of unlike sizes; experts that MXFP4 can hold.
MODEL = ("model.layers=3", "model.mla_heads=3", "model.value_dim=8", "model.latent=64", "model.expert_width=32")
KEPT_IN_FP32 = (".conv", ".dt_bias", ".a_log", ".mixer.gain", ".bias")


def recipe_for(corpus, folder, *settings):
    short = "run.stop_step=2", "checkpoint.every=1", "eval.tokens=0"
    return tiny(f"data.path={corpus}", f"run.dir={folder}", *MODEL, *short, *settings)


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    """Saved by four ranks, each with a part of every matrix."""
    folder = tmp_path_factory.mktemp("run")
    on_ranks(4, pretrain, recipe_for(corpus, folder, "parallel.ep=2", "parallel.shard=0"))
    return folder


def exported(run, folder, *settings):
    main([f"run.dir={run}", f"output={folder}", *settings])
    return folder


def masters(run, step=None):
    """As torch's own reader assembles them."""
    checkpoint = open_checkpoint(run, step)
    trainer = Trainer(tiny(*MODEL), ALONE, torch.float32)
    checkpoint.load(trainer.state())
    return trainer.parts[0]


def rounded(model, experts="bf16"):
    for name, tensor in model.state_dict().items():
        if not name.endswith(KEPT_IN_FP32):
            tensor.copy_(tensor.bfloat16())
        if experts == "mxfp4" and ".routed." in name:
            tensor.copy_(mxfp4.decode(*mxfp4.encode(tensor.flatten(0, 1))).view_as(tensor))
    return model


def tensors_in(folder):
    return {name: x for file in folder.glob("model*.safetensors") for name, x in load_file(file).items()}


@pytest.mark.parametrize(("experts", "step"), [("bf16", None), ("mxfp4", 1)])
def test_export_then_import_gives_the_same_logits(run, tmp_path, experts, step):
    exported(run, tmp_path, f"experts={experts}", f"step={step or 'null'}", "shard_gb=5e-5")
    found, expected = k3train.from_pretrained(tmp_path), LanguageModel(rounded(masters(run, step), experts)).eval()
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    ids = torch.arange(60).view(2, 30)
    assert torch.equal(found(ids), expected(ids))

    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    files = {file.name: load_file(file) for file in tmp_path.glob("*.safetensors")}
    sizes = [sum(x.nbytes for x in tensors.values()) for tensors in files.values()]
    assert index["weight_map"] == {name: file for file, tensors in files.items() for name in tensors}
    assert len(sizes) > 1 and max(sizes) <= 50_000 and sum(sizes) == index["metadata"]["total_size"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["max_position_embeddings"], config["eos_token_id"]) == (16, 256)
    if experts == "mxfp4":
        ignored = "|".join(pattern.removeprefix("re:") for pattern in config["quantization_config"]["ignore"])
        linear = [name for name in index["weight_map"] if re.search(r"_proj|\.w\d|lm_head", name)]
        assert all(bool(re.match(ignored, name)) == name.endswith(".weight") for name in linear)


def test_re_exporting_the_golden_model_changes_nothing(tmp_path):
    write_weights(released_weights(GOLDEN), tmp_path, packed=False, shard_bytes=3e5)
    torch.testing.assert_close(tensors_in(tmp_path), tensors_in(GOLDEN), rtol=0, atol=0)  # dtypes too
    ours, theirs = write_config(released_config(GOLDEN), 2**20, 157), json.loads((GOLDEN / "config.json").read_text())
    differing = {key for key, value in theirs.items() if ours.get(key) != value}
    assert differing == {"bos_token_id", "pad_token_id", "transformers_version"}


def test_the_released_shape_builds_from_its_config_alone(tmp_path):
    config = load_recipe(["recipe=k3_2p8t"]).model.released
    (tmp_path / "config.json").write_text(json.dumps(write_config(config, 2**20, None)))
    model = k3train.from_pretrained(tmp_path, device="meta")
    assert model.k3.config == config
    assert sum(x.numel() for x in model.state_dict().values()) == count(config).parameters


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:270", "another model's"])
def test_the_tokeniser_gives_the_ids_of_the_store(corpus, run, tmp_path, tokenizer):
    if tokenizer == "another model's":
        tokenizer = exported(run, tmp_path / "other")
        (tokenizer / "tokenizer_config.json").write_text('{"model_max_length": 1024, "bos_token": "a"}')
    pretrain(recipe_for(corpus, tmp_path / "run", f"data.tokenizer={tokenizer}", "run.stop_step=1"))
    found = Tokenizer.from_file(str(exported(tmp_path / "run", tmp_path / "out") / "tokenizer.json"))
    store = TokenStore(open_checkpoint(tmp_path / "run").manifest["store"])
    tokens = next(store.documents("train"))
    assert found.encode(store.vocabulary.decode(tokens).decode()).ids == tokens.tolist()
    settings, config = (json.loads((tmp_path / f"out/{name}config.json").read_text()) for name in ("tokenizer_", ""))
    assert {found.token_to_id(settings[name]) for name in ("bos_token", "eos_token")} == {store.end_of_text}
    assert settings["model_max_length"] == config["max_position_embeddings"] and settings["tokenizer_class"]
    text = "".join(map(chr, range(300))) + " 漢字 🙂\r\n"
    assert store.vocabulary.decode(found.encode(text).ids) == text.encode()
    assert found.decode(found.encode(text).ids) == text


def test_a_run_keeps_its_tokeniser_and_lends_its_weights_to_no_other(corpus, run, tmp_path):
    pretrain(recipe_for(corpus, tmp_path / "bpe", "data.tokenizer=bpe:270", f"data.cache={tmp_path}/cache"))
    shutil.rmtree(tmp_path / "cache")
    assert Tokenizer.from_file(str(exported(tmp_path / "bpe", tmp_path / "out") / "tokenizer.json")).id_to_token(269)
    for folder in ("bpe", "out"):
        settings = corpus, tmp_path / "next", f"run.init_from={tmp_path / folder}"
        with pytest.raises(UserError, match="tokeniser, bytes, is not") as refusal:
            pretrain(recipe_for(*settings))
        assert not (tmp_path / "next").exists()
        pretrain(recipe_for(*settings, str(refusal.value).rstrip(".").split()[-1], "run.stop_step=1"))
        shutil.rmtree(tmp_path / "next")
    with pytest.raises(UserError, match=r"data\.tokenizer=bytes"):
        pretrain(recipe_for(corpus, tmp_path / "next", f"run.init_from={run}", "data.tokenizer=bpe:270"))
    (open_checkpoint(tmp_path / "bpe").path / "tokenizer/tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match=r"tokenizer\.json is truncated or altered"):
        open_checkpoint(tmp_path / "bpe")


def test_a_checkpoint_with_no_copy_takes_the_tokeniser_of_its_store(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert (exported("tests/train/runs/version-1", tmp_path) / "tokenizer.json").exists()


def test_a_checkpoint_that_is_pruned_in_mid_read_is_named(run, tmp_path):
    stored = saved_weights(open_checkpoint(shutil.copytree(run / "checkpoints/step-1", tmp_path / "step-1")))
    shutil.rmtree(tmp_path / "step-1")
    with pytest.raises(UserError, match="step-1 was pruned"):
        stored.fill(torch.zeros(1), "head")


def test_a_checkpoint_opens_though_its_data_uri_would_now_be_refused(run):
    checkpoint = open_checkpoint(run)
    checkpoint.manifest["recipe"]["data"]["path"] = "abfs://books/train.jsonl?sv=1&sig=secret"
    assert saved_recipe(checkpoint).data.path is None


def test_the_first_of_several_ends_of_text_is_taken(run, tmp_path):
    config = json.loads((file := exported(run, tmp_path) / "config.json").read_text())
    file.write_text(json.dumps(config | {"eos_token_id": [256, 10]}))
    assert released_tokenizer(file.parent).load().vocabulary.end_of_text == 256


def test_a_store_that_has_moved(run, tmp_path):
    store = shutil.copytree(open_checkpoint(run).manifest["store"], tmp_path / "store")
    assert (exported(run, tmp_path / "a", f"store={store}") / "tokenizer.json").exists()
    assert not (exported(run, tmp_path / "b", "store=none") / "tokenizer.json").exists()
    for wrong, message in {tmp_path: "is not one", ROOT / "tests/data/stores/version-1": "not this run's"}.items():
        with pytest.raises(UserError, match=message):
            exported(run, tmp_path / "c", f"store={wrong}")


def test_a_folder_is_neither_overwritten_nor_half_written(run, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        exported(run, tmp_path)

    def full(weight):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(mxfp4, "encode", full)
    with pytest.raises(UserError, match="No space left"):
        exported(run, tmp_path / "out", "experts=mxfp4")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_experts_too_narrow_for_mxfp4_are_refused(corpus, tmp_path):
    pretrain(recipe_for(corpus, tmp_path / "run", "model.expert_width=16", "run.stop_step=1"))
    with pytest.raises(UserError, match=r"model\.expert_width to be a multiple of 32"):
        exported(tmp_path / "run", tmp_path / "out", "experts=mxfp4")


def test_only_the_pieces_asked_for_are_read():
    def piece(start):
        return Piece(start, 4, lambda: reads.append(start) or torch.arange(start, 99))

    reads, part = [], torch.zeros(6, dtype=torch.int64)
    stored = Stored(tiny().model, {"x": [piece(start) for start in (12, 4, 0, 8)]})
    stored.fill(part, "x", 6)
    assert part.tolist() == [6, 7, 8, 9, 10, 11] and reads == [4, 8]
    with pytest.raises(UserError, match="the whole of x"):
        stored.fill(part, "x", 11)


def started_from(folders, recipe):
    """For each folder: the first row and the values of all that this rank stores."""
    with prepared(recipe) as (_, _, mesh, dtype):
        results = []
        for folder in folders:
            check_initial(folder, recipe.model)
            trainer = Trainer(recipe, mesh, dtype)
            load_initial(folder, trainer)
            engine = trainer.engine
            assert not any(moment.any() for bucket in engine.buckets for moment in bucket.moments.values())
            assert all(torch.equal(x, engine.masters[name].to(x.dtype)) for name, x in engine.weights.items())
            parts = {name: (engine.bucket_of[name].rows[name].start, x.numpy()) for name, x in engine.masters.items()}
            results.append(parts | {f"{name}.bias": (0, moe.bias.numpy()) for name, moe in trainer.moes.items()})
        return results


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(3, ["parallel.shard=0"]), (4, ["parallel.pp=2", "parallel.ep=2", "parallel.shard=1", "precision=bf16"])],
)
def test_a_run_starts_from_an_export_or_a_checkpoint(run, corpus, tmp_path, ranks, layout):
    sources = {
        run: masters(run),
        run / "checkpoints/step-1": masters(run, 1),
        exported(run, tmp_path, "experts=mxfp4"): rounded(masters(run), "mxfp4"),
    }
    results = on_ranks(ranks, started_from, list(sources), recipe_for(corpus, tmp_path, "run.seed=1", *layout))
    for model, by_rank in zip(sources.values(), zip(*results, strict=True), strict=True):
        expected = model.state_dict()
        assert {name for parts in by_rank for name in parts} == expected.keys()
        for parts in by_rank:
            for name, (row, values) in parts.items():
                assert torch.equal(torch.from_numpy(values), expected[name][row:][: len(values)]), name


def test_another_model_is_refused_with_the_settings_to_pass(run, tmp_path):
    for folder in (run, GOLDEN):
        with pytest.raises(UserError, match=r"model\.layers=") as refusal:
            check_initial(folder, tiny("model.pattern=KM").model)
        settings = str(refusal.value).partition("add: ")[2].split()
        check_initial(folder, tiny("model.pattern=KM", "model.init_std=0.5", *settings).model)
    check_initial(run, tiny(*MODEL, "model.pattern=K").model)  # the same three layers
    for folder, message in {tmp_path: "has no checkpoint", tmp_path / "absent": "is not a folder"}.items():
        with pytest.raises(UserError, match=message):
            check_initial(folder, tiny().model)
