"""Packed documents, awkward lengths, extreme gates and memory, through the whole model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from k3train.model.pretrained import LanguageModel
from tests.ops.compare import relative_rms
from tests.support import assert_close, copies, draw_documents, packed, tiny_trainer


@pytest.fixture(scope="module")
def trainer():
    return tiny_trainer("model.layers=4")


@settings(max_examples=8)
@given(st.lists(st.sampled_from([1, 2, 3, 15, 16, 17, 33, 64, 65]), min_size=1, max_size=3), st.integers(0, 5))
def test_a_pack_gives_the_gradients_of_its_documents_alone(trainer, lengths, padding):
    lengths = [*lengths, 9]  # with one-token documents alone, some gradients would be rounding noise around zero
    documents = draw_documents(*lengths)
    together = trainer.gradients(packed([documents], sum(lengths) + padding))
    grads = copies(trainer.engine.grads)
    alone = trainer.gradients([packed([[document]], len(document) - 1)[0] for document in documents])
    assert together.loss == pytest.approx(alone.loss, rel=1e-12)
    assert together.work == alone.work
    assert_close(grads, trainer.engine.grads, 1e-9)


@pytest.mark.parametrize(("second_row", "promised"), [((8,), 8), ((3, 5), 0), ((7,), 0), ((), 0)])
def test_attention_is_promised_whole_rows_only_when_they_are(second_row, promised):
    (micro,) = packed([draw_documents(8), draw_documents(*second_row)], 8)
    assert micro.arguments(micro.columns)[2].key_ranges.row == promised


def test_a_batch_of_padding_alone_gives_zeros(trainer):
    outcome = trainer.gradients(packed([[]], 7))
    assert (outcome.loss, outcome.grad_norm, outcome.work.tokens) == (0, 0, 0)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (1, 1), (3, 67)])
def test_any_batch_shape_runs_forward_and_backward(trainer, shape):
    trainer.engine.zero_grads()
    logits = LanguageModel(trainer.parts[0])(torch.zeros(shape, dtype=torch.int64))
    logits.square().sum().backward()
    assert logits.shape == (*shape, 272)
    assert trainer.engine.reduce_grads().isfinite()
    assert (trainer.engine.reduce_grads() > 0) == (logits.numel() > 0)


@pytest.mark.parametrize("biases", [(30.0,), (-30.0,), (30.0, -30.0)], ids=["closed", "open", "alternating"])
def test_extreme_decay_gates_in_bf16(biases):
    grads = {}
    for dtype in (torch.bfloat16, torch.float64):
        trainer = tiny_trainer("model.layers=2", "model.dense_layers=2", "model.init_std=0.05", dtype=dtype)
        trainer.engine.masters["layers.0.mixer.dt_bias"].view(-1, len(biases)).copy_(torch.tensor(biases))
        assert trainer.gradients(packed([draw_documents(150)], 150)).finite
        grads[dtype] = trainer.engine.grads
    for name in ("embedding", "layers.0.mixer.qkv", "layers.0.mixer.conv", "layers.0.mixer.beta"):
        assert relative_rms(grads[torch.bfloat16][name], grads[torch.float64][name]) < 0.05, name


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if torch.is_tensor(x)]
        self.elements = max([self.elements, *sizes])
        return result


def test_nothing_is_length_by_length_or_length_by_vocabulary():
    length = 4096
    trainer = tiny_trainer("model.layers=2", f"model.vocab={length}", dtype=torch.float32)
    with LargestTensor() as largest:
        trainer.gradients(packed([draw_documents(length)], length))
    assert length < largest.elements <= length * length // 8
