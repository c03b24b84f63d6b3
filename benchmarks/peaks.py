"""The planner's estimate of peak memory beside the peak of three real steps, for each stage of a recipe.

    python -m benchmarks.peaks recipe=k3_proxy run.activations=recompute

It takes pretrain.py's settings, and runs under torchrun too. Rows are random tokens in `documents=` equal documents.
"""

import sys
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from k3train.config.load import load_recipe, take
from k3train.data import Batch
from k3train.ops.dispatch import forced
from k3train.parallel.mesh import arrange, pick_device, world_group
from k3train.plan.choose import Planner
from k3train.plan.machines import GIB, this_machine
from k3train.plan.settle import settled
from k3train.train.batches import stage_batches
from k3train.train.trainer import Trainer
from k3train.train.warm_up import compile_ahead


def random_rows(length: int, documents: int, vocab: int, rows: Sequence[int]) -> Batch:
    tokens = np.random.default_rng(rows).integers(vocab, size=(len(rows), length + 1), dtype=np.int32)
    index = np.broadcast_to(np.arange(length, dtype=np.int32), (len(rows), length))
    return Batch(tokens[:, :-1], tokens[:, 1:], index - index % -(-length // documents), index >= 0, index.size)


def main(arguments: Sequence[str]) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a GPU.")
    (documents,), settings = take(arguments, "documents")
    recipe = load_recipe(settings)
    machine = this_machine(device := pick_device(recipe.run.device)).running(recipe)
    with world_group(device) as world, forced(machine.path):
        recipe.run = settled(recipe, world.size, machine)
        plans, mesh = Planner.of(recipe, world.size, machine).plans(), arrange(world, recipe.parallel, device)
        compile_ahead(recipe.model, device)
        trainer = Trainer(recipe, mesh, machine.dtype)
        for index, (stage, plan) in enumerate(zip(recipe.curriculum.stages, plans, strict=True)):
            read = partial(random_rows, stage.length, int(documents or 1), recipe.model.vocab)
            micros = stage_batches(recipe, index, mesh, read)
            for _ in range(3):  # the first runs eagerly, and the others record and replay the graphs
                trainer.step(micros, lr=1e-4)
            peaks = world.collect((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
            (allocated, reserved), work = np.max(peaks, 0) / GIB, plan.option.work
            if mesh.leads:
                print(
                    f"{work.tokens:,} tokens in rows of {work.row:,}, {work.activations}: "
                    f"estimated {plan.memory.total / GIB:.2f} GiB, allocated {allocated:.2f}, reserved {reserved:.2f}"
                )
            trainer.graphs.free()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main(sys.argv[1:])
