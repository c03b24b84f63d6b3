"""The DeepSpeed engine: ZeRO-1 or ZeRO-2 for the matrices, with their optimiser state on the device or on the host.

ZeRO reduces the gradients, keeps a partition of the masters on each rank, and gathers the new weights. Each partition
is a bucket, so the update, QK-Clip and checkpoints are the native engine's own. The small fp32 parameters stay
replicated, as they do under FSDP2: DeepSpeed would round them to bf16. So does the vision tower.
"""

import atexit
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from k3train.config.recipe import Recipe
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.model.weights import Declared, Role, install
from k3train.ops.grads import attach_sum
from k3train.optim.bucket import Bucket
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh, Spread
from k3train.train.engine import Engine
from k3train.train.rows import Rows

REDUCED_AT_ONCE = 1 << 26  # elements of gradient


class ZeroEngine(Engine):
    def __init__(
        self, parts: Sequence[K3 | Vision], roots: Sequence[nn.Module], mesh: Mesh, dtype: torch.dtype, recipe: Recipe
    ) -> None:
        self.mid_step = False  # whether DeepSpeed holds gradients
        super().__init__(parts, roots, mesh, dtype, recipe)
        self.sums = []  # DeepSpeed clears `.grad` on purpose

    def _buckets(self, declared: dict[str, Declared]) -> list[Bucket]:
        """ZeRO cuts a group into equal runs. A group of one row size, padded with spare rows, is cut between rows."""
        world = self.mesh.world

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(shape, dtype=self.dtype, device=self.mesh.device))

        replicated = {name: d for name, d in declared.items() if d.role.wide or d.role.everywhere}
        self.matrices = {name: zeros(*d.shape) for name, d in declared.items() if name not in replicated}
        alike: dict[tuple[int, bool], dict[str, torch.Size]] = defaultdict(dict)
        for name, matrix in self.matrices.items():
            alike[matrix[0].numel(), declared[name].role.decay][name] = matrix.shape
        groups = []
        for (width, _), shapes in alike.items():
            unit = world.size * (1 + width % 2)  # ZeRO's runs are of even length
            spare = zeros(unit - sum(shape[0] for shape in shapes.values()) % unit, width)
            groups.append([*(self.matrices[name] for name in shapes), spare])
        optimizer = AlreadyUpdated([{"params": group} for group in groups], {})
        self.deepspeed = _initialise(Matrices(groups), optimizer, self.recipe, self.mesh, self.dtype)
        self.partitions = [
            Partition(Role(None, decay, wide=False), shapes, group["params"][0].detach(), world)
            for ((_, decay), shapes), group in zip(alike.items(), optimizer.param_groups, strict=True)
        ]
        return [*self.partitions, *super()._buckets(replicated)]

    def _install(self, part: K3 | Vision, root: nn.Module) -> None:
        replicated = {name: self.weights[name] for name in part.declared if name not in self.matrices}
        install(part, replicated, self.mesh.device, torch.float32)
        for name in replicated:
            attach_sum(part.get_parameter(name), self.grads[name])
        part.load_state_dict(self.matrices, assign=True, strict=False)

    def zero_grads(self) -> None:
        self._end_step()  # that of a skipped batch, whose masters are as they were
        super().zero_grads()

    def backward(self, loss: Tensor, last: bool) -> None:
        self.mid_step = True
        self.deepspeed.set_gradient_accumulation_boundary(last)
        self.deepspeed.backward(self.deepspeed(loss))

    def reduce_grads(self) -> Tensor:
        if self.mesh.device.type == "cuda":
            torch.cuda.synchronize()  # offloaded gradients may still be on their way
        for name in self.matrices:
            matrix: Any = self.matrices[name]
            # DeepSpeed's public getter reads the same fragment, but then sends the whole gradient to every rank.
            if matrix._hp_mapping is not None:
                found = matrix._hp_mapping.get_lp_grad_fragment(matrix._index_in_param_group)
                if found.numel() == matrix.numel():  # ZeRO-1 in bf16 keeps it whole, even on a rank with some rows
                    found = self.stored(name, found.view_as(matrix))
                self.grads[name].copy_(found.view_as(self.grads[name]))
        return super().reduce_grads()

    def refresh_shards(self) -> None:
        if not self._end_step():
            self.deepspeed.optimizer.update_lp_params()

    def _end_step(self) -> bool:
        """DeepSpeed's step drops its gradients. Returns whether it also gathered the weights from the masters."""
        if not self.mid_step:
            return False
        self.mid_step = False
        self.deepspeed.step()
        return self.deepspeed.was_step_applied()

    def _as_saved(self, name: str, part: Tensor) -> Tensor:
        if name not in self.matrices:
            return part
        return Rows.of(part, self.bucket_of[name].rows[name].start, len(self.matrices[name]))


class Partition(Bucket):
    """This rank's run of rows, out of matrices that lie end to end. It has none of most."""

    def __init__(self, role: Role, shapes: dict[str, torch.Size], masters: Tensor, world: Group) -> None:
        self.role, self.shapes, self.spread = role, shapes, Spread(Group(), world, Group())
        width = next(iter(shapes.values()))[1:].numel()
        count = len(masters) // width
        self.rows, first = {}, world.rank * count
        for name, shape in shapes.items():
            self.rows[name] = range(shape[0])[max(first, 0) : max(first + count, 0)]
            first -= shape[0]
        self.sizes = [len(rows) * width for rows in self.rows.values()]
        self.master = self.weight = masters[: sum(self.sizes)]
        self._add_grad_and_moments()


class Matrices(nn.Module):
    """What DeepSpeed takes for the model. It sees each loss pass through, and hooks the parameters for backward."""

    def __init__(self, groups: list[list[nn.Parameter]]) -> None:
        super().__init__()
        self.groups = nn.ModuleList(map(nn.ParameterList, groups))

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class AlreadyUpdated(torch.optim.Optimizer):
    """What DeepSpeed takes for the optimiser. It replaces each group's parameters by this rank's masters."""

    def step(self, closure: Any = None) -> Any:
        """`optim.optimizer` has changed the masters by now."""


def _initialise(model: nn.Module, optimizer: AlreadyUpdated, recipe: Recipe, mesh: Mesh, dtype: torch.dtype) -> Any:
    os.environ["DS_ACCELERATOR"] = mesh.device.type  # read on import
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or a CPU run first compiles collectives of its own, for a minute
    logging.getLogger("DeepSpeed").addFilter(lambda record: "untested optimizer" not in record.getMessage())
    warnings.filterwarnings("ignore", "`torch.distributed.all_gather_into_tensor` is deprecated")
    if not dist.is_initialized():  # one process has no group, and DeepSpeed would look for one through MPI
        backend = dist.get_default_backend_for_device(mesh.device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)
    # Context ranks are plain data ranks here: DeepSpeed rescales the gradients if it is told of them. A group of its
    # own making would ignore parallel.timeout.
    ranks = SimpleNamespace(
        get_data_parallel_group=lambda: dist.group.WORLD,
        get_data_parallel_world_size=lambda: mesh.world.size,
        get_model_parallel_group=lambda: None,
        get_model_parallel_world_size=lambda: 1,
        get_model_parallel_rank=lambda: 0,
    )
    config = {
        # No averaging over micro-batches or ranks, and no clipping: the trainer scales the sum.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_allreduce_op": "sum",
        "gradient_clipping": 0,
        # With offload, DeepSpeed's own skipping would leave a non-finite sum behind for the next step.
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": False},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {
            "stage": recipe.parallel.zero,
            "reduce_bucket_size": REDUCED_AT_ONCE,
            "offload_optimizer": {"device": "cpu", "pin_memory": True} if recipe.parallel.offload else None,
        },
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    with redirect_stdout(None):  # ZeRO-1 in bf16 prints its memory use at length
        return deepspeed.initialize(model=model, optimizer=optimizer, mpu=ranks, config=config)[0]
