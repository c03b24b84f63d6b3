"""Takes tokens to their experts and the weighted sums back, forward and backward.

A token goes once to each rank that computes any of its pairs, with its whole row of weights and seats. That rank sums
its own pairs, and the token's rank sums those answers.

Shapes: R ranks, S tokens a rank, K experts a token, H experts at home on a rank, L latent width, N tokens received.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3train.parallel.config import ParallelConfig
from k3train.parallel.experts import planner
from k3train.parallel.experts.collective import Collective
from k3train.parallel.experts.tape import Tape, wide_leaf
from k3train.parallel.experts.transport import Transport
from k3train.parallel.group import Group

# (x [N, L], weights [N, K], chosen [N, K], *matrices, borrowed=, pairs=) -> [N, L]. `borrowed` is empty, or holds the
# matrices of the experts from H on. At most `pairs` of `chosen` are not -1.
Compute = Callable[..., Tensor]


def plan_on(device: torch.device) -> Callable[..., planner.Plan]:
    return (planner if device.type == "cpu" else import_module(f"{__package__}.planner_kernel")).plan


class Dispatcher:
    """One serves all layers of a rank: its transport holds the one pool of slots, and the buffers for tokens."""

    def __init__(
        self,
        group: Group,
        balanced: bool = True,
        transport: str = "collective",
        timeout: float = ParallelConfig.timeout,
    ) -> None:
        self.group, self.balanced = group, balanced
        self.transport: Transport = Collective(group)
        if transport == "symmetric" and group.size > 1:
            from k3train.parallel.experts.symmetric import Symmetric  # it needs Triton

            self.transport = Symmetric(group, timeout)

    def __call__(
        self,
        compute: Compute,
        x: Tensor,  # [S, L], with the same S on all ranks
        weights: Tensor,  # [S, K]
        chosen: Tensor,  # [S, K] int32, among all ranks' experts
        matrices: Sequence[Tensor],  # each [H, ...]
        meanwhile: Callable[[], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """The routed sum [S, L], and the result of `meanwhile`, which runs while the tokens travel."""
        if self.group.size == 1:
            return compute(x, weights, chosen, *matrices), meanwhile()
        with torch.no_grad():
            trip = Trip(self.transport, self.balanced, x, weights, chosen, matrices)
        shared = meanwhile()
        if torch.is_grad_enabled():
            return RoundTrip.apply(trip, compute, x, weights, *matrices), shared
        return trip.combine(trip.arrive(compute)(trip.rows, trip.weights, *matrices, *trip.slots)), shared


class Trip:
    """One layer's exchange for one micro-batch. Making it starts the tokens and the lent experts on their way."""

    def __init__(
        self, transport: Transport, balanced: bool, x: Tensor, weights: Tensor, chosen: Tensor,
        matrices: Sequence[Tensor],
    ) -> None:  # fmt: skip
        group, self.transport, self.matrices, self.held = transport.group, transport, matrices, len(matrices[0])
        plan = plan_on(x.device)(chosen, group.size * self.held, group.rank, transport.gather, balanced)
        most_pairs = chosen.numel() * (1 if balanced else group.size)
        self.tokens, self.loans, self.arrivals = transport.routes(plan, most_pairs)
        self.rows, self.weights, self.seats = (
            transport.buffer(name, self.arrivals.rows, like)
            for name, like in [("tokens", x), ("weights", weights), ("seats", plan.seats)]
        )
        self.slots = [transport.buffer(f"slots {i}", self.held, own) for i, own in enumerate(matrices) if balanced]
        self.wait = self.send(x, (weights, self.weights), (plan.seats, self.seats))

    def send(self, x: Tensor, *along: tuple[Tensor, Tensor]) -> Callable[[], None]:
        """Start to fill the rows and the slots. `along` holds further values of each token, with their buffers."""
        parcels = [(self.tokens, rows, buffer) for rows, buffer in [(x, self.rows), *along]]
        parcels += [(self.loans, own, slots) for own, slots in zip(self.matrices, self.slots, strict=False)]
        return self.transport.spread(parcels)

    def arrive(self, compute: Compute) -> Callable[..., Tensor]:
        """This rank's work, as a function of the rows, their weights, its own matrices and the slots."""
        self.wait()
        chosen = planner.seats_on(self.transport.group.rank, self.seats, self.held)
        chosen = chosen.where(self.arrivals.filled[:, None], -1)

        def work(rows: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
            own, borrowed = stacks[: len(self.matrices)], stacks[len(self.matrices) :]
            # The weights are copied out of their buffer because backward does not send them again.
            return compute(rows, weights.clone(), chosen, *own, borrowed=borrowed, pairs=self.arrivals.pairs)

        return work

    def combine(self, answers: Tensor) -> Tensor:
        return self.transport.collect([(self.tokens, answers, None)])[0]


class RoundTrip(torch.autograd.Function):
    """Keeps the [S, L] latent, not what was received. Backward sends it and the lent experts again."""

    @staticmethod
    def forward(ctx: Any, trip: Trip, compute: Compute, x: Tensor, weights: Tensor, *matrices: Tensor) -> Tensor:
        leaves = [received.detach().requires_grad_() for received in (trip.rows, trip.weights)]
        ctx.trip, ctx.tape = trip, Tape([*leaves, *map(wide_leaf, (*matrices, *trip.slots))])
        answers, activations = ctx.tape.record(trip.arrive(compute))
        ctx.save_for_backward(x, *activations)
        return trip.combine(answers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        trip, (x, *activations) = ctx.trip, ctx.saved_tensors
        d_answers = trip.transport.buffer("gradients", len(trip.rows), grad)
        trip.send(x, (grad, d_answers))()
        d_rows, d_weights, *d_stacks = ctx.tape.gradients(d_answers, activations)
        d_own, d_slots = d_stacks[: len(trip.matrices)], d_stacks[len(trip.matrices) :]
        parcels = [(trip.tokens, d_rows, None), (trip.tokens, d_weights, None)]
        for own, found, borrowed in zip(trip.matrices, d_own, d_slots, strict=False):
            parcels.append((trip.loans, borrowed, own.grad if found is None else found))
        d_x, d_weights, *_ = trip.transport.collect(parcels)
        return None, None, d_x, d_weights, *d_own
