"""Batches and routes made to hit the corners of each axis, and the bytes that the axes send."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.pipelining import PipelineStage
from torch.utils.checkpoint import checkpoint

from k3train.errors import UserError
from k3train.model import head_groups
from k3train.model.packing import Packing
from k3train.parallel.config import ParallelConfig
from k3train.parallel.context import Context
from k3train.parallel.group import Group
from k3train.parallel.mesh import arrange, world_group
from k3train.parallel.pipeline import balanced_stages
from k3train.train.parts import stage_spans
from tests.ranks import on_ranks
from tests.support import draw_documents, packed, tiny, tiny_trainer

CPU = torch.device("cpu")


@contextmanager
def trainer_in(*settings):
    with world_group(CPU) as world:
        yield tiny_trainer(*settings, mesh=arrange(world, tiny(*settings).parallel, CPU))


def micros_for(trainer, rows, length):
    micros = packed(rows, length, 1, trainer.mesh, trainer.recipe.cp(0))
    return [micro._replace(activations=trainer.recipe.activations(0)) for micro in micros]


def assert_parts_equal(trainer, parts, whole, limit):
    for name, part in parts.items():
        torch.testing.assert_close(
            part, trainer.engine.stored(name, whole[name]), rtol=0, atol=limit * whole[name].abs().max()
        )


def compare_with_one_process(settings, batches, length, idle_experts=0):
    with trainer_in(*settings) as trainer:
        alone = tiny_trainer(*(setting for setting in settings if setting.startswith("model")))
        assert_parts_equal(trainer, trainer.engine.masters, alone.engine.masters, 0)
        for moe in (*trainer.moes.values(), *alone.moes.values()):
            moe.bias[:idle_experts] = -10
        for lengths in batches:
            rows = [draw_documents(*row, seed=seed) for seed, row in enumerate(lengths)]
            scores = [t.score(micros_for(t, rows, length)) for t in (trainer, alone)]
            found, expected = (t.gradients(micros_for(t, rows, length)) for t in (trainer, alone))
            assert scores[0][0] == pytest.approx(scores[1][0], rel=1e-12)
            assert scores[0][1] == found.work == expected.work
            assert found[:4] == pytest.approx(expected[:4], rel=1e-12)
            assert trainer.mesh.world.collect(found) == [found] * trainer.mesh.world.size
            assert_parts_equal(trainer, trainer.engine.grads, alone.engine.grads, 1e-9)
            for name, moe in trainer.moes.items():
                assert torch.equal(trainer.mesh.stage.sum_(moe.histogram), alone.moes[name].histogram)
                assert not moe.load[:idle_experts].any()


def test_boundaries_on_and_beside_a_split():
    """Shards of 20: on a split; one to three tokens either side; over three ranks; ranks with padding alone."""
    rows = [(20, 20, 40), (19, 22, 21, 18), (18, 25, 14, 23), (10, 45, 25), (80,), (9,), (19, 1, 1, 1, 30)]
    on_ranks(4, compare_with_one_process, ["model.layers=3", "parallel.cp=4"], [[row] for row in rows], 80)


def test_a_row_of_several_zigzag_rounds():
    on_ranks(2, compare_with_one_process, ["model.layers=2", "parallel.cp=2"], [[(900, 150)]], 1100)


@pytest.mark.parametrize("balanced", [True, False])
def test_a_rank_whose_experts_get_no_tokens(balanced):
    settings = ["model.layers=3", "parallel.ep=2", "parallel.shard=0", f"parallel.balanced={balanced}"]
    on_ranks(4, compare_with_one_process, settings, [[(30,), (5, 9), (1,)]], 30, 4)


@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_all_axes_with_few_tokens_and_with_recomputation(activations):
    settings = [f"parallel.{s}" for s in ("pp=2", "interleave=2", "ep=2", "cp=2", "shard=0")]
    settings += ["model.layers=5", f"run.activations={activations}"]
    on_ranks(8, compare_with_one_process, settings, [[(24,), (5, 9), (2,), (), (7, 17)], [(5,)]], 24)


def bytes_sent(settings, lengths):
    """By this rank in a step of two rows: all-to-all outside MLA, and point to point."""
    sent, totals = Counter(), []
    exchange = dist.all_to_all_single

    def count_exchange(result, x, *rest):
        sent["all-to-all"] += x.nbytes
        return exchange(result, x, *rest)

    def counting(name):
        original = getattr(PipelineStage, name)

        def send_ops(stage, *arguments):
            ops = original(stage, *arguments)
            sent.update({"point to point": sum(op.tensor.nbytes for op in ops)})
            return ops

        return patch.object(PipelineStage, name, send_ops)

    with (
        trainer_in(*settings) as trainer,
        patch.object(dist, "all_to_all_single", count_exchange),
        counting("get_fwd_send_ops"),
        counting("get_bwd_send_ops"),
    ):
        for mla in trainer.mlas.values():
            mla.forward = lambda x, packing: x
        for length in lengths:
            trainer.gradients(micros_for(trainer, [draw_documents(length)] * 2, length))
            totals.append(sent.copy())
            sent.clear()
    return totals


def test_kda_sends_the_same_bytes_at_any_length():
    short, long = on_ranks(2, bytes_sent, ["model.layers=2", "parallel.cp=2"], [32, 1024])[0]
    maps, halo = 2 * (2 * 4 * 16 * 16), 3 * 3 * 4 * 16  # to both ranks; to the next
    assert short == long == {"all-to-all": 2 * 2 * (maps + halo) * 8}  # two rows, both ways, in fp64


def test_a_hop_carries_only_the_blocks_that_the_next_rank_lacks():
    settings = ["model.layers=8", "model.block=1", "parallel.pp=2", "parallel.interleave=4"]
    sent = sum(totals[0]["point to point"] for totals in on_ranks(2, bytes_sent, settings, [16]))
    tensor = 2 * 2 * 16 * 32 * 8  # two rows, both ways, in fp64
    whole_stacks = sum(range(2, 9)) * tensor
    assert sent == (2 + 6 * 1) * tensor < whole_stacks


@given(st.integers(2, 9), st.integers(1, 5000))
def test_context_ranks_attend_to_equally_many_keys(size, tokens):
    contexts = [Context(Group(None, rank, size)) for rank in range(size)]
    index = torch.arange(contexts[0].padded(tokens))
    queries = [context.queries(index) for context in contexts]
    assert torch.equal(torch.cat(queries).sort().values, index)
    assert len({int(mine.sum()) for mine in queries}) == 1 and len(index) // size > 3


def test_head_groups_do_not_keep_their_keys_and_values(monkeypatch):
    """The op here saves k and v as they are, as the kernel does."""
    keys = []

    def product(q, k, v, *_):
        keys.append(torch.multiprocessing.reductions.StorageWeakRef(k.untyped_storage()))
        return q * k + k * v, q[..., 0].T

    monkeypatch.setattr(head_groups, "attention", product)
    latent, ups = torch.randn(5, 4, requires_grad=True), list(torch.randn(3, 6, 4))
    ranges, grads = Packing.of_rows(1, 5, CPU).key_ranges, []
    for groups in (None, 1, 2):
        mixed, _ = head_groups.latent_attention(latent, latent, latent, ups, 3, groups, ranges)
        assert keys[-1].expired() == bool(groups)
        grads += torch.autograd.grad(torch.cat(mixed, 1).sum(), latent)
        torch.testing.assert_close(grads[-1], grads[0])

    def layer(x):
        keys.append(torch.multiprocessing.reductions.StorageWeakRef((x := x + 0).untyped_storage()))
        return torch.cat(head_groups.latent_attention(x, x, x, ups, 3, 2, ranges)[0], 1)

    mixed = checkpoint(layer, latent, use_reentrant=False)
    assert all(key.expired() for key in keys[-4:])  # the latent too, under recomputation
    torch.testing.assert_close(*torch.autograd.grad(mixed.sum(), latent), grads[0])


@given(st.lists(st.floats(1, 100), min_size=1, max_size=30), st.data())
def test_stages_cover_the_layers_evenly(costs, data):
    spans = balanced_stages(costs, stages := data.draw(st.integers(1, len(costs))))
    assert len(spans) == stages and all(spans) and [i for span in spans for i in span] == list(range(len(costs)))
    totals = [sum(costs[i] for i in span) for span in spans]
    assert max(totals) - min(totals) <= stages * max(costs)


def test_a_large_head_takes_the_place_of_layers():
    assert stage_spans(tiny("parallel.pp=2", "model.vocab=10_000")) == [range(7), range(7, 8)]


@pytest.mark.parametrize(
    ("sizes", "ranks", "message"),
    [
        ({"pp": 3}, 8, r"pp=3 does not divide the 8 ranks\. The nearest .* 8 ranks: parallel.pp=4; or parallel.pp=2"),
        ({"ep": 3}, 6, r"ep=3 does not divide the 8 experts.*: parallel.ep=2;"),
        ({"pp": 2, "cp": [1, 8]}, 8, r"cp=8 does not divide the 4 ranks.*parallel.cp=\[1,4\]"),
        ({"pp": 4, "interleave": 4}, 4, r"cannot cut 8 layers.*parallel.interleave=2"),
        ({"shard": 3}, 4, r"shard=3 does not divide.*: parallel.shard=4"),
        ({"cp": 2}, 1, r"1 ranks: parallel.cp=1\.$"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(sizes, ranks, message):
    with pytest.raises(UserError, match=message):
        ParallelConfig(**sizes).check(ranks, layers=8, experts=8)
