"""The start-up summary: what is about to be trained, on what, and by which code."""

import pkgutil
from dataclasses import asdict

import torch

from k3train import ops
from k3train.config.model import ModelConfig
from k3train.data import shortages, supply
from k3train.model.counts import count, count_mtp, count_projector, count_tower
from k3train.ops.dispatch import path_for
from k3train.plan.choose import Plan, Planner
from k3train.plan.machines import GIB, Machine, this_machine
from k3train.plan.settle import shortage
from k3train.plan.stages import stage_spans
from k3train.train.identity import changes
from k3train.train.run import Run
from k3train.units import short

MOST_SOURCES = 12  # listed for a stage; the notes name any source that runs short
PATHS = {"reference": "torch references", "kernel": "GPU kernels", "fp8": "GPU kernels with fp8 products"}


def summary(run: Run) -> dict[str, str]:
    model, mesh, store, curriculum = run.recipe.model, run.mesh, run.store, run.curriculum
    device = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "CPU"
    parallel, machine = run.recipe.parallel, this_machine(mesh.device).running(run.recipe)
    planner = Planner.of(run.recipe, mesh.world.size, machine)
    pieces = [piece for rank in range(parallel.pp) for piece in planner.layout.pieces(rank)] + planner.layout.towers
    declared, released = [parameter for piece in pieces for parameter in piece.declared], count(model.released)
    muon = sum(p.shape.numel() for p in declared if p.role.block and run.recipe.optim.kind == "muon")
    adamw = sum(parameter.shape.numel() for parameter in declared) - muon
    op_names = ", ".join(module.name for module in pkgutil.iter_modules(ops.__path__) if module.ispkg)
    path = PATHS[path_for(mesh.device, run.dtype)]
    facts = {
        "model": f"{short(released.parameters)} parameters, {short(released.active)} active; "
        f"{model.mixers.count('K')} KDA and {model.mixers.count('M')} MLA layers; "
        f"{model.top_k} of {model.experts} experts{_extras(model)}",
        "compute": f"{mesh.world.size} x {device} in {str(run.dtype).removeprefix('torch.')}; "
        f"MFU is against {short(run.peak_flops)} FLOP/s each, from {run.peak_source}",
        "ops": f"{path}{' in CUDA graphs' * run.trainer.graphs.enabled}: {op_names}",
        "optimiser": f"Muon for {short(muon)}, " * bool(muon) + f"AdamW for {short(adamw)}; "
        f"{run.recipe.optim.schedule} from a peak rate of {run.recipe.optim.lr:g}",
        "data": f"{run.recipe.data.path or 'installed Python source'}: {short(store.train_tokens)} tokens, "
        f"{short(store.held_out_tokens)} more held out, in {store.folder}",
    }
    notes = shortages(supplies := supply(run.loader))
    if parallel.engine == "deepspeed":
        facts["layout"] = f"DeepSpeed ZeRO-{parallel.zero}{', with the optimiser on the host' * parallel.offload}"
    elif mesh.world.size > 1:
        layers = " ".join(str(len(span)) for span in stage_spans(run.recipe))
        facts["layout"] = f"pp {parallel.pp} (layers {layers}), ep {parallel.ep}, shard {mesh.matrices.shards.size}"
    for index, (stage, plan) in enumerate(zip(curriculum.stages, planner.plans(), strict=True)):
        cp = run.recipe.cp(index)
        split = f" on dp {mesh.stage.size // cp} x cp {cp}" * (mesh.stage.size > 1)
        lines = [f"{stage.steps:,} steps of {stage.rows:,} x {stage.length:,} tokens{split}", _passes(plan, machine)]
        sources = sorted((row for row in supplies if row.stage == index + 1), key=lambda row: -row.needed)
        lines += [
            f"  {row.source}: {short(row.needed)} of {short(row.available)}, read {row.passes:,.2f} times so far, "
            f"{row.long_share:.0%} in long documents"
            for row in sources[:MOST_SOURCES]
        ]
        if rest := sources[MOST_SOURCES:]:
            lines.append(f"  {len(rest)} more: {short(sum(row.needed for row in rest))}")
        facts[f"stage {index + 1}"] = "\n".join(lines)
        if stage.rows < mesh.stage.size // cp:
            notes.append(f"Stage {index + 1} has fewer rows than data ranks, so some idle: raise its parallel.cp.")
        if not plan.fits:
            notes.append(f"Stage {index + 1} may run out of memory. {shortage(plan, machine)}.")
    if notes:
        facts["note"] = "\n".join(notes)
    facts["folder"] = str(run.folder)
    if run.resumed:
        changed = changes(run.resumed.manifest["recipe"], asdict(run.recipe))
        facts["folder"] += "\n".join([f", resuming after step {run.resumed.step}", *changed])
    return facts


def _extras(model: ModelConfig) -> str:
    tower = short((count_tower(model) + count_projector(model)).parameters)
    seeing = f"\nof them, {tower} in a vision tower of {model.vision.layers} blocks" * bool(model.vision.layers)
    return seeing + f"\nand {short(count_mtp(model).parameters)} more in a multi-token prediction layer" * model.mtp


def _passes(plan: Plan, machine: Machine) -> str:
    work, host = plan.option.work, f", and {plan.host / GIB:.1f} on the host" * bool(plan.host)
    return (
        f"  in {plan.option.passes:,} x {work.tokens:,} a rank, with run.activations={work.activations}: "
        f"an estimated {plan.memory.total / GIB:.1f} of {machine.memory / GIB:.0f} GiB{host}"
    )
