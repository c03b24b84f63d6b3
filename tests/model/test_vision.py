"""The vision tower against the released code's outputs and gradients, and against plain formulas."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import k3train
from k3train.errors import UserError
from k3train.model.patches import Patches
from k3train.model.pretrained import released_config, released_weights
from k3train.model.released import layout, read_config, write_config
from k3train.model.vision import EPS, Sight
from k3train.ops.dispatch import forced
from k3train.ops.rotary import rotated
from k3train.train.encoder import encode
from k3train.train.export import write_weights
from tests.model.test_golden import INTERPRETED, LIMITS
from tests.support import assert_close

GOLDEN, CPU = Path(__file__).with_name("golden") / "vision", torch.device("cpu")
EXPECTED = load_file(GOLDEN / "expected.safetensors")
IDS, GRIDS, PIXELS = EXPECTED["expanded_input_ids"], EXPECTED["grid_thws"], EXPECTED["pixels"].double() / 127.5 - 1


def golden_tower(clips="joint"):
    vision = k3train.from_pretrained(GOLDEN, dtype=torch.float64).vision
    vision.tower.config = replace(vision.tower.config, clips=clips)
    return vision


def gradients(module, output):
    names, parameters = zip(*module.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(output.sin().sum(), parameters), strict=True))


@pytest.mark.parametrize("dtype", LIMITS)
def test_logits_loss_and_every_gradient(dtype):
    model = k3train.from_pretrained(GOLDEN, dtype=dtype)
    logits = model(IDS, pixel_values=PIXELS.float(), grid_thws=GRIDS)
    loss = F.cross_entropy(logits[0, :-1], EXPECTED["labels"][0, 1:])
    loss.backward()
    assert (logits - EXPECTED["logits"]).abs().max() <= LIMITS[dtype][0]
    assert abs(loss.item() - EXPECTED["loss"].item()) <= LIMITS[dtype][1]
    tensors = model.k3.state_dict(keep_vars=True) | model.vision.state_dict(keep_vars=True)
    grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in tensors.items()}
    found = {
        f"grad.{name}": torch.cat([grads[ours].flatten()[start:][:size] for ours, start, size in spans]).view(shape)
        for name, shape, spans in layout(model.k3.config)
    }
    assert_close(found, {name: x for name, x in EXPECTED.items() if name.startswith("grad.")}, LIMITS[dtype][2])


@pytest.mark.parametrize(("dtype", "path"), [INTERPRETED])
def test_the_tower_on_the_kernels(dtype, path):
    vision, clip = k3train.from_pretrained(GOLDEN, dtype=dtype).vision, (PIXELS[-72:], GRIDS[-1:])
    expected = gradients(vision, vision(*clip))
    with forced(path):
        found = gradients(vision, output := vision(*clip))
    assert (output - EXPECTED["vision.projected"][-6:]).abs().max() < 2e-4
    assert_close(found, expected, 2e-4)


@given(*[st.integers(1, 9)] * 4)
def test_the_position_table_is_resized_as_torch_does(rows, columns, table_rows, table_columns):
    table = torch.randn(table_rows, table_columns, 3, dtype=torch.float64)
    patches = Patches(torch.tensor([[1, 2, 2], [2, rows, columns]]), CPU, torch.float64)
    found = patches.resizing(table_rows, table_columns)(table.flatten(0, 1))[4:]
    expected = F.interpolate(table.permute(2, 0, 1)[None], (rows, columns), mode="bilinear")[0].flatten(1).T
    torch.testing.assert_close(found, expected.repeat(2, 1))


@pytest.mark.parametrize("clips", ["joint", "divided"])
@pytest.mark.parametrize(("most_patches", "keep_last"), [(1, False), (75, True), (120, False)])
def test_passes_and_recomputation_change_nothing(clips, most_patches, keep_last):
    vision = golden_tower(clips)
    found, expected = encode(vision, EXPECTED["pixels"], GRIDS.numpy(), most_patches, keep_last), vision(PIXELS, GRIDS)
    torch.testing.assert_close(found, expected)
    assert_close(gradients(vision, found), gradients(vision, expected), 1e-10)


def test_divided_attention_is_within_frames_and_then_across_them():
    block, patches = golden_tower().tower.blocks[0], Patches(torch.tensor([[1, 2, 2], [3, 2, 4]]), CPU, torch.float64)
    x, turns = torch.randn(28, 32, dtype=torch.float64), patches.turns(16)

    def attended(x, order):
        y = F.rms_norm(x, [32], block.attention_gain, EPS) @ block.qkv.T
        q, k, v = (part.view(3, 8, 3, 16).permute(order) for part in rotated(y.view(24, 3, 3, 16), turns[4:]))
        mixed = F.scaled_dot_product_attention(q, k, v).permute(*torch.tensor(order).argsort())
        return x + mixed.reshape(24, 48) @ block.out.T

    y = attended(attended(x[4:], (0, 2, 1, 3)), (1, 2, 0, 3))
    y = y + F.gelu(F.rms_norm(y, [32], block.mlp_gain, EPS) @ block.up.T, approximate="tanh") @ block.down.T
    found = sum(block(x, 0 * x, Sight(turns, patches.within_frames(), patches.across_frames())))
    torch.testing.assert_close(found[4:], y)


def test_divided_attention_changes_clips_alone():
    joint, divided = (golden_tower(clips)(PIXELS, GRIDS) for clips in ("joint", "divided"))
    torch.testing.assert_close(divided[:-6], joint[:-6])
    assert (divided[-6:] - joint[-6:]).abs().max() > 0.01


def test_re_exporting_changes_nothing(tmp_path):
    write_weights(released_weights(GOLDEN), tmp_path, packed=False, shard_bytes=1e9)
    (file,) = tmp_path.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), load_file(GOLDEN / "model.safetensors"), rtol=0, atol=0)
    config, theirs = released_config(GOLDEN), json.loads((GOLDEN / "config.json").read_text())
    ours = write_config(config, 2**20, 157, placeholder=158)
    assert {key for key, value in theirs.items() if ours[key] != value} == {
        "bos_token_id",
        "pad_token_id",
        "text_config",
    }
    config.vision.clips = "divided"
    assert read_config(write_config(config, 2**20, 157)) == config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid_thws": None}, "together"),
        ({"grid_thws": GRIDS[:, 1:]}, r"not \[items, 3\]"),
        ({"grid_thws": GRIDS + 1}, "even numbers"),
        ({"pixel_values": PIXELS[1:]}, r"calls for \[192, 3, 14, 14\]"),
        ({"pixel_values": EXPECTED["pixels"]}, "scaled"),
        ({"input_ids": IDS.unique_consecutive()[None]}, "has 3 placeholders and grid_thws calls for 36"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(change, message):
    with pytest.raises(UserError, match=message):
        k3train.from_pretrained(GOLDEN)(**{"input_ids": IDS, "pixel_values": PIXELS, "grid_thws": GRIDS} | change)


def test_labels_are_not_taken_for_tokens():
    with pytest.raises(UserError, match="negative id"):
        k3train.from_pretrained(GOLDEN)(IDS.masked_fill(IDS[0, 0] == IDS, -100), PIXELS, GRIDS)


def test_images_need_a_tower():
    with pytest.raises(UserError, match="no vision tower"):
        k3train.from_pretrained(GOLDEN.parent)(IDS, PIXELS, GRIDS)
