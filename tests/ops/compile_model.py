"""Compiles every kernel of a training step without a GPU, and prints what each needs.

python -m tests.ops.compile_model 90 k3_1b [setting=value ...]
"""

import sys

import torch

from k3train.config.load import load_recipe
from k3train.model.packing import Packing
from k3train.parallel.mesh import Mesh
from k3train.train.trainer import Trainer
from tests.ops.compile_only import compiling, resources

if __name__ == "__main__":
    arch, name, *settings = sys.argv[1:]
    recipe, meta = load_recipe([f"recipe={name}", *settings]), torch.device("meta")
    length = recipe.curriculum.stages[0].length
    with compiling(int(arch)) as kernels:
        trainer = Trainer(recipe, Mesh.alone(meta), torch.bfloat16)
        ids = torch.empty(max(recipe.micro_batch(0), length), dtype=torch.int32, device=meta)
        trainer.parts[0](ids, ids, Packing.of(ids, ids.bool(), length, whole_rows=False)).backward()
        for bucket in trainer.engine.buckets:
            trainer.optimizer.buckets = [bucket] if bucket.role.block else []  # torch's AdamW has no meta version
            trainer.optimizer.step(*torch.empty(2, device=meta))
    print(*map(resources, kernels.values()), sep="\n")
