import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from k3train.config.load import load_recipe
from k3train.model.counts import count
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.model.weights import initialise, normal
from tests.support import draw_documents, packed, tiny, tiny_trainer


def test_the_released_model():
    counts = count(load_recipe(["recipe=k3_2p8t"]).model.released)
    assert (counts.parameters, counts.active) == (2_779_931_834_976, 104_189_612_640)
    assert (
        count(load_recipe(["recipe=k3_2p8t", "model.vision.layers=0"]).model.released).parameters == 2_779_484_476_000
    )


@pytest.mark.parametrize("recipe", ["k3_tiny", "k3_small", "k3_proxy", "k3_1b", "k3_2p8t"])
def test_the_formula_counts_the_built_model(recipe):
    config = load_recipe([f"recipe={recipe}"]).model
    config.check_kernel_limits()
    parts = [K3(config), *([Vision(config.vision, config.hidden)] if config.vision.layers else [])]
    assert count(config).parameters == sum(x.numel() for part in parts for x in part.state_dict().values())


def test_flops_count_active_experts_and_the_delta_rule():
    def flops(*settings):
        return count(tiny(*settings).model).token_flops

    assert flops("model.top_k=3") - flops() == 7 * 6 * 3 * 16 * 16  # one more expert in each of 7 layers
    assert flops("model.experts=9") - flops() == 7 * 6 * 32  # only the router grows
    projections, recurrence = 32 * (5 * 16 + 1) + 16 * 16 + 3 * 4 * 16, 3 * 16 * 16
    assert flops("model.kda_heads=5") - flops() == 6 * 6 * (projections + recurrence)


def test_flops_agree_with_torchs_count_of_the_projections():
    trainer = tiny_trainer("model.pattern=M", "model.dense_layers=8")
    with FlopCounterMode(display=False) as counter:
        trainer.gradients(packed([draw_documents(10)], 10))
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    head_gradient = 2 * 10 * 272 * 32  # formed in place, which the counter does not see
    assert counted + head_gradient == 10 * count(trainer.recipe.model).token_flops


def test_work_leaves_out_padding_and_counts_causal_pairs_within_documents():
    (micro,) = packed([draw_documents(3, 4), draw_documents(1)], 10)
    assert (micro.work.tokens, micro.work.pairs) == (8, 6 + 10 + 1)
    assert count(tiny().model).flops(0, 17) == 17 * 2 * 6 * 4 * (24 + 16)  # 2 MLA layers of 4 heads


def test_initial_values_depend_on_seed_name_and_place_alone():
    def drawn(start, size, name="a", seed=0):
        initialise(part := torch.empty(size), start, name, normal, 0.02, seed)
        return part

    whole = drawn(0, 100_000)
    assert torch.equal(drawn(777, 1000), whole[777:1777])
    assert whole.std() == pytest.approx(0.02, rel=0.01)
    others = torch.stack([whole, whole.roll(1), drawn(0, 100_000, name="b"), drawn(0, 100_000, seed=1)])
    assert (others.corrcoef() - torch.eye(4)).abs().max() < 0.015
