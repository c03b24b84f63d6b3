"""The model against outputs and gradients of the released code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import k3train
from k3train.errors import UserError
from k3train.model import moe, mxfp4
from k3train.model.packing import Packing
from k3train.model.released import layout
from k3train.ops.dispatch import forced
from tests.ops.compare import GPU

GOLDEN = Path(__file__).with_name("golden")
EXPECTED = load_file(GOLDEN / "expected.safetensors")
LIMITS = {torch.float32: (1e-3, 2e-5, 1e-3), torch.float64: (1e-5, 1e-6, 1e-5)}  # logits, loss, gradients
INTERPRETED = pytest.param(torch.float32, "kernel", marks=pytest.mark.skipif(GPU, reason="needs the interpreter"))


@pytest.mark.parametrize("dtype", LIMITS)
def test_logits_and_routes(dtype, monkeypatch):
    routes, route = [], moe.route
    monkeypatch.setattr(moe, "route", lambda *args: routes.append(route(*args)) or routes[-1])
    logits = k3train.from_pretrained(GOLDEN, dtype=dtype)(EXPECTED["input_ids"])
    assert (logits - EXPECTED["logits"]).abs().max() <= LIMITS[dtype][0]
    assert len(routes) == 8
    for layer, (weights, chosen) in enumerate(routes, 1):
        chosen, order = chosen.sort()
        assert torch.equal(chosen, EXPECTED[f"layers.{layer}.router_indices"].flatten(0, 1))
        assert (weights.gather(1, order) - EXPECTED[f"layers.{layer}.router_weights"].flatten(0, 1)).abs().max() < 2e-4


@pytest.mark.parametrize(("dtype", "path"), [(torch.float32, "reference"), (torch.float64, "reference"), INTERPRETED])
def test_loss_and_every_gradient(dtype, path):
    model, ids = k3train.from_pretrained(GOLDEN, dtype=dtype).k3, EXPECTED["input_ids"]
    labels = torch.nn.functional.pad(EXPECTED["labels"][:, 1:], (0, 1), value=-100).flatten()
    with forced(path):
        loss = model(ids.flatten(), labels, Packing.of_rows(*ids.shape, ids.device)) / (labels >= 0).sum()
        loss.backward()
    assert abs(loss.item() - EXPECTED["loss"].item()) <= LIMITS[dtype][1]
    tensors = model.state_dict(keep_vars=True)
    grads = {name: x.grad if x.requires_grad else torch.zeros_like(x) for name, x in tensors.items()}
    found = {
        f"grad.{name}": torch.cat([grads[ours].flatten()[start:][:size] for ours, start, size in spans]).view(shape)
        for name, shape, spans in layout(model.config)
    }
    assert found.keys() == {name for name in EXPECTED if name.startswith("grad.")}
    for name, grad in found.items():
        assert (grad - EXPECTED[name]).abs().max() <= LIMITS[dtype][2] * EXPECTED[name].abs().max(), name


def test_a_folder_laid_out_like_the_release(tmp_path):
    """Nested config, prefixed names, several files under an index, and A_log padded with zeros."""
    config = {"model_type": "kimi_k3", "text_config": json.loads((GOLDEN / "config.json").read_text())}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {
        f"language_model.{name}": torch.nn.functional.pad(x, (0, 29)) if name.endswith("A_log") else x
        for name, x in load_file(GOLDEN / "model.safetensors").items()
    }
    files = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    ids = EXPECTED["input_ids"][:, :20]
    assert torch.equal(k3train.from_pretrained(tmp_path)(ids), k3train.from_pretrained(GOLDEN)(ids))


def test_packed_experts_are_decoded(tmp_path):
    shutil.copy(GOLDEN / "config.json", tmp_path)
    tensors, name = load_file(GOLDEN / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    del tensors[name]
    tensors[f"{name}_packed"] = torch.full((16, 16), 0xA7, dtype=torch.uint8)
    tensors[f"{name}_scale"] = torch.full((16, 1), 120, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    up = k3train.from_pretrained(tmp_path).state_dict()["k3.layers.1.ffn.routed.gate_up"][2, 16:]
    assert torch.equal(up, torch.tensor([6 / 128, -1 / 128]).repeat(16, 16))


def test_another_quantisation_is_refused(tmp_path):
    shutil.copy(GOLDEN / "config.json", tmp_path)
    tensors = load_file(GOLDEN / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lm_head\.weight is in torch\.float8"):
        k3train.from_pretrained(tmp_path)


@pytest.mark.parametrize("group", ["random", "edge", "all_bytes"])
def test_mxfp4_decoding(group):
    vectors = load_file(GOLDEN / "mxfp4.safetensors")
    decoded = mxfp4.decode(vectors[f"{group}.weight_packed"], vectors[f"{group}.weight_scale"])
    assert torch.equal(decoded, vectors[f"{group}.dequantized"])


@pytest.mark.parametrize("group", ["random", "edge"])
def test_mxfp4_encoding(group):
    vectors = load_file(GOLDEN / "mxfp4.safetensors")
    packed, scales = mxfp4.encode(vectors[f"{group}.weight"])
    assert torch.equal(packed, vectors[f"{group}.weight_packed"])
    assert torch.equal(scales, vectors[f"{group}.weight_scale"])


@given(st.binary(min_size=16, max_size=16), st.integers(0, 250))
def test_mxfp4_keeps_the_values_it_can_hold(codes, scale):
    weight = mxfp4.decode(torch.tensor([list(codes)], dtype=torch.uint8), torch.tensor([[scale]], dtype=torch.uint8))
    assert torch.equal(mxfp4.decode(*mxfp4.encode(weight)), weight)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_cut_short_is_named(tmp_path, file):
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (tmp_path / file).write_bytes((GOLDEN / file).read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{file} cannot be read"):
        k3train.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"routed_scaling_factor": 2.5}, "routed_scaling_factor=2.5"),
        ({"attn_res_block_size": None}, "no attn_res_block_size"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[96, 64\]"),
        ({"first_k_dense_replace": 2}, "no tensor model.layers.1.mlp"),
    ],
)
def test_another_model_is_refused(tmp_path, change, message):
    shutil.copy(GOLDEN / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((GOLDEN / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        k3train.from_pretrained(tmp_path)
