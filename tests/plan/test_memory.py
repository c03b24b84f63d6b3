"""The estimate, which is put together from pieces, against the whole model and real ranks."""

from unittest.mock import patch

import pytest
import torch

from k3train.activations import shelves
from k3train.config.activations import Policy
from k3train.config.load import load_recipe
from k3train.model.stack import K3
from k3train.parallel.mesh import arrange, world_group
from k3train.plan.choose import Planner
from k3train.plan.live import LiveBytes
from k3train.plan.machines import H100, this_machine
from k3train.plan.meta import measuring, meta_batch, on_meta
from tests.parallel.test_corners import bytes_sent
from tests.ranks import on_ranks
from tests.support import draw_documents, packed, tiny, tiny_trainer

CPU = torch.device("cpu")


def one_stage(length, batch):
    return f"curriculum.stages=[{{length:{length},batch:{batch},tokens:{batch}}}]"


def test_live_bytes_count_a_storage_once_and_until_it_is_freed():
    outside = torch.empty(1000, device="meta")
    with LiveBytes() as live:
        x = outside[:100].add_(1) * 2
        view, wide = x.view(10, 10), torch.empty(50, dtype=torch.float64, device="meta")
        del x, wide
        assert (live.now, live.peak) == (400, 800)
        del view
    assert live.now == 0


@pytest.mark.parametrize(
    ("policy", "cp", "settings"),
    [
        ("keep", 1, []),
        ("keep", 4, ["model.mtp=true"]),
        ("keep", 1, ["model.attnres=false", "model.latent=null", "curriculum.stages.0.quantised=true"]),
        ("fp8", 1, []),
        ("recompute", 1, []),
        ("segment:32768", 2, []),
        ("offload", 1, []),
        ("recompute+offload", 1, []),
    ],
)
def test_the_pieces_add_up_to_the_whole_model(policy, cp, settings):
    row = 131_072 * cp
    recipe = load_recipe(
        ["recipe=k3_1b", one_stage(row, row), f"run.activations={policy}", f"parallel.cp={cp}", *settings]
    )
    (plan,), model = Planner.of(recipe, cp, H100).plans(), K3(recipe.model)
    work = plan.option.work._replace(alone=plan.option.work.alone and Policy.parse(policy).replayable)
    on_meta(model, work)
    (ids, packing), offloaded = meta_batch(work), []

    def on_host(x):
        offloaded.append(x.nbytes)
        return torch.empty((), dtype=x.dtype).expand(x.shape)

    with patch.object(shelves, "_on_host", on_host), measuring(model, work) as live:
        model(ids, ids, packing).backward()
    assert plan.memory.activations + plan.memory.working == pytest.approx(live.peak, rel=0.06)
    assert plan.host == pytest.approx(sum(offloaded), rel=0.06)


@pytest.mark.parametrize("policy", ["keep", "recompute"])
def test_the_reference_ops_are_estimated_roughly(policy):
    settings = ["model=k3_small", one_stage(512, 512), f"run.activations={policy}"]
    trainer = tiny_trainer(*settings, dtype=torch.float32)
    (plan,) = Planner.of(trainer.recipe, 1, this_machine(CPU).running(trainer.recipe)).plans()
    micros = [micro._replace(activations=policy) for micro in packed([draw_documents(512)], 512)]
    with LiveBytes("cpu") as live:
        trainer.gradients(micros)
    assert plan.memory.activations + plan.memory.working == pytest.approx(live.peak, rel=0.3)


def peaks_by_micro_batches(settings, work):
    with world_group(CPU) as world:
        trainer, peaks = tiny_trainer(*settings, mesh=arrange(world, tiny(*settings).parallel, CPU)), []
        for count in (4, 16):
            micros = packed([draw_documents(16)] * count, 16, 1, trainer.mesh)
            with LiveBytes("cpu") as live:
                getattr(trainer, work)(micros)
            peaks.append(live.peak)
        return peaks


@pytest.mark.parametrize("work", ["gradients", "score"])
def test_a_pipeline_needs_no_more_memory_for_more_micro_batches(work):
    hop, settings = 3 * 16 * 128 * 8, ["model.layers=2", "model.hidden=128", "parallel.pp=2"]
    for few, many in on_ranks(2, peaks_by_micro_batches, settings, work):
        assert many - few < hop


@pytest.mark.parametrize(
    ("axis", "kind", "settings"),
    [
        ("cp", "all-to-all", ["model.layers=2", "parallel.cp=2"]),
        ("pp", "point to point", ["model.block=1", "parallel.pp=2", "parallel.interleave=2"]),
    ],
)
def test_the_traffic_is_what_ranks_send(axis, kind, settings):
    """`bytes_sent` leaves MLA out, and counts what a rank gathers from itself and KDA's halo."""
    recipe = tiny(one_stage(32, 64), "run.micro_batch=1", "precision=fp32", *settings)
    planner = Planner.of(recipe, 2, this_machine(CPU).running(recipe))
    if axis == "cp":
        chunk = planner.layout.chunks[0][0]
        chunk.pieces[:] = [piece for piece in chunk.pieces if piece.mixer != "M"]
    planned = getattr(planner.plans()[0].option.speed.traffic, axis) * 2  # the ranks ran in fp64
    sent = [totals[0][kind] for totals in on_ranks(2, bytes_sent, settings, [32])]
    halo = 2 * 2 * 3 * 3 * 4 * 16 * 8
    assert planned in (sent if axis == "pp" else [(sent[0] - halo) / 2])
