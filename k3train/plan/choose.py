"""Plans each curriculum stage. Where the micro-batch or the policy is `auto`, it takes the fastest that fits."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from k3train.config.activations import Policy
from k3train.config.recipe import AUTO, MICRO_BATCH, Recipe, of_stage
from k3train.plan.layout import Layout
from k3train.plan.machines import Machine
from k3train.plan.memory import Memory, least, peak, unshared
from k3train.plan.passes import Pass, passes_of
from k3train.plan.speed import Speed, speed

MOST_TOKENS = 65_536  # in a micro-batch on the kernels; more would gain next to nothing
ROOM = 0.9  # of a device's memory. The rest is for the allocator's gaps, the CUDA context and NCCL.


class Option(NamedTuple):
    """One way to run a stage."""

    speed: Speed
    micro_batch: int
    passes: int
    work: Pass


class Plan(NamedTuple):
    option: Option
    memory: Memory  # of the fullest rank
    needed: float  # its peak, and beside that what CUDA graphs hold or, on a CPU, a checkpoint's copy
    host: float  # bytes that a rank offloads, at the most
    device_load: float  # each is a share of that memory
    host_load: float

    @property
    def load(self) -> float:
        return max(self.device_load, self.host_load)

    @property
    def fits(self) -> bool:
        return self.load <= ROOM


class Planner(NamedTuple):
    recipe: Recipe
    layout: Layout
    machine: Machine

    @classmethod
    def of(cls, recipe: Recipe, ranks: int, machine: Machine) -> "Planner":
        return cls(recipe, Layout.of(recipe, ranks), machine)

    def plans(self) -> list[Plan]:
        """For each stage, the fastest that fits; or else the nearest to fitting."""
        found = []
        for index in range(len(self.recipe.curriculum.stages)):
            options = list(self.options(index, self.recipe.cp(index)))
            found.append(self.fastest(options) or self.nearest(options))
        return found

    def options(self, index: int, cp: int, policies: Iterable[str] = (), least_segment: int = 0) -> Iterator[Option]:
        """From the largest micro-batch to the smallest, and for each from the fastest policy to the leanest."""
        size, policy = (of_stage(x, index) for x in (self.recipe.run.micro_batch, self.recipe.run.activations))
        most, last = MOST_TOKENS if self.machine.kernels else MICRO_BATCH, None
        for tokens in [most >> halvings for halvings in range(most.bit_length())] if size == AUTO else [size]:
            count, work = passes_of(self.recipe, index, self.layout, tokens, cp)
            if work != last:
                names = policies or _policies(range(least_segment, work.tokens), self.machine)
                for name in names if policy == AUTO else [policy]:
                    each = work._replace(activations=name)
                    yield Option(speed(*self, count, each), tokens, count, each)
            last = work

    def fastest(self, options: Iterable[Option], room: float = ROOM) -> Plan | None:
        """That fits. Most that do not are told by a bound or by one rank, which saves measuring them."""
        depth = self.layout.parallel.pp
        ranks = sorted(range(depth), key=lambda rank: 0 < rank < depth - 1)
        for option in sorted(options, key=lambda option: option.speed.seconds):
            bounds = (least(*self, rank, option.passes, option.work).total for rank in ranks)
            may_fit = all(bound <= room * self.machine.memory for bound in bounds)
            if may_fit and all(self.sized(option, [rank]).load <= room for rank in ranks):
                return self.sized(option)
        return None

    def nearest(self, options: list[Option]) -> Plan:
        """The leanest are far slower, and gain nothing where the update sets the peak or the host is what is full."""
        on_device = [option for option in options if not Policy.parse(option.work.activations).offload]
        leanest = [self.sized(option) for option in options[-1:] + on_device[-1:]]
        load = min(plan.load for plan in leanest)
        return (load <= 1 and self.fastest(options, min(load + 0.01, 1))) or leanest[0]

    def sized(self, option: Option, ranks: Iterable[int] = ()) -> Plan:
        peaks = [peak(*self, rank, option.passes, option.work) for rank in ranks or range(self.layout.parallel.pp)]
        memory, host = max((memory for memory, _ in peaks), key=sum), max(host for _, host in peaks)
        saved = memory.gradients + memory.optimiser  # a checkpoint's copy of masters and moments is on the host too
        needed = memory.total + unshared(*self, option.work) + saved * (not self.machine.host_memory)
        host_load = host and (host + saved) / self.machine.host_memory
        return Plan(option, memory, needed, host, needed / self.machine.memory, host_load)


def _policies(allowed: range, machine: Machine) -> list[str]:
    """Those that leave the gradients unchanged. More than 16 segments would save next to nothing more."""
    sizes = [size for size in (32_768, 16_384, 8192, 4096, 2048) if size in allowed]
    segments = [f"segment:{size}" for size in sizes if size == sizes[0] or allowed.stop <= 16 * size]
    recomputing = ["recompute", *segments]
    return ["keep", *recomputing, *(f"{name}+offload" for name in recomputing if machine.host_memory)]
