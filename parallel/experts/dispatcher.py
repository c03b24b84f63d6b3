"""Takes tokens to their experts and the weighted sums back, forward and backward.

A token goes once to each rank that computes any of its pairs, with its whole row of weights and seats. That rank sums
its own pairs, and the token's rank sums those answers.

Shapes: R ranks, S tokens a rank, K experts a token, H experts at home on a rank, L latent width, N tokens received.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3train.errors import require_choice
from k3train.parallel.config import ParallelConfig
from k3train.parallel.experts import planner
from k3train.parallel.experts.collective import Collective
from k3train.parallel.experts.tape import Tape
from k3train.parallel.experts.transport import Transport
from k3train.parallel.group import Group

# (x [N, L], weights [N, K], chosen [N, K], *matrices, pairs=) -> [N, L]. At most `pairs` of `chosen` are not -1.
Compute = Callable[..., Tensor]


class Dispatcher:
    """One serves all layers of a rank: its transport holds the one pool of slots, and the buffers for tokens."""

    def __init__(
        self,
        group: Group,
        balanced: bool = True,
        transport: str = "collective",
        timeout: float = ParallelConfig.timeout,
    ) -> None:
        require_choice("parallel.transport", transport, "collective", "symmetric")
        self.group, self.balanced = group, balanced
        self.transport: Transport = Collective(group)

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
        work, inputs = trip.arrive(compute)
        return trip.combine(work(*inputs, *trip.pools)), shared


class Trip:
    """One layer's exchange for one micro-batch. Making it starts the tokens and the lent experts on their way."""

    def __init__(
        self, transport: Transport, balanced: bool, x: Tensor, weights: Tensor, chosen: Tensor,
        matrices: Sequence[Tensor],
    ) -> None:  # fmt: skip
        group, self.transport, self.held = transport.group, transport, len(matrices[0])
        plan = planner.plan(chosen, group.size * self.held, group.rank, transport.gather, balanced)
        most_pairs = chosen.numel() * (1 if balanced else group.size)
        self.tokens, self.loans, self.arrivals = transport.routes(plan, most_pairs)
        self.rows, self.weights, self.seats = (
            transport.buffer(name, self.arrivals.rows, like)
            for name, like in [("tokens", x), ("weights", weights), ("seats", plan.seats)]
        )
        # The experts' kernels take one stack of matrices, so a pool holds a copy of this rank's own before the slots.
        seats = self.held * (2 if balanced else 1)
        self.pools = [transport.buffer(f"pool {i}", seats, matrix) for i, matrix in enumerate(matrices)]
        self.wait = self.send(x, matrices, (weights, self.weights), (plan.seats, self.seats))

    def send(self, x: Tensor, matrices: Sequence[Tensor], *along: tuple[Tensor, Tensor]) -> Callable[[], None]:
        """Start to fill the rows and the pools. `along` holds further values of each token, with their buffers."""
        parcels = [(self.tokens, rows, buffer) for rows, buffer in [(x, self.rows), *along]]
        parcels += [(self.loans, matrices[i], slots) for i, slots in self.slots(self.pools)]
        wait = self.transport.spread(parcels)
        for pool, matrix in zip(self.pools, matrices, strict=True):
            pool[: self.held].copy_(matrix)
        return wait

    def slots(self, pools: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        return [(i, pool[self.held :]) for i, pool in enumerate(pools) if len(pool) > self.held]

    def arrive(self, compute: Compute) -> tuple[Compute, tuple[Tensor, Tensor]]:
        """This rank's work as a function of rows, weights and pools, and the first two of those."""
        self.wait()
        seat = self.seats - self.transport.group.rank * 2 * self.held
        chosen = seat.where((seat >= 0) & (seat < 2 * self.held) & self.arrivals.filled[:, None], -1)

        def work(rows: Tensor, weights: Tensor, *pools: Tensor) -> Tensor:
            return compute(rows, weights.clone(), chosen, *pools, pairs=self.arrivals.pairs)  # weights are sent once

        return work, (self.rows, self.weights)

    def combine(self, answers: Tensor) -> Tensor:
        return self.transport.collect([(self.tokens, answers, None)])[0]


class RoundTrip(torch.autograd.Function):
    """Keeps the [S, L] latent, not what was received. Backward sends it and the lent experts again."""

    @staticmethod
    def forward(ctx: Any, trip: Trip, compute: Compute, x: Tensor, weights: Tensor, *matrices: Tensor) -> Tensor:
        ctx.trip, ctx.tape, ctx.matrices = trip, Tape(), matrices
        answers, activations = ctx.tape.record(*trip.arrive(compute), wide=trip.pools)
        ctx.save_for_backward(x, *activations)
        return trip.combine(answers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        trip, (x, *activations) = ctx.trip, ctx.saved_tensors
        d_answers = trip.transport.buffer("gradients", len(trip.rows), grad)
        trip.send(x, ctx.matrices, (grad, d_answers))()
        d_rows, d_weights, *d_pools = ctx.tape.gradients(d_answers, activations)
        d_matrices = [d_pool[: trip.held].contiguous() for d_pool in d_pools]
        parcels = [(trip.tokens, d_rows, None), (trip.tokens, d_weights, None)]
        parcels += [(trip.loans, d_slots, d_matrices[i]) for i, d_slots in trip.slots(d_pools)]
        d_x, d_weights, *_ = trip.transport.collect(parcels)
        return None, None, d_x, d_weights, *d_matrices
