"""Runs a layer a segment at a time, saving only its input, and runs each segment again just before its backward.

The working memory is then that of one segment. KDA carries its state from each segment to the next. Attention cannot
be cut that way, and is too dear to repeat: it runs once over all tokens, in as many head groups as there are segments,
and its output is saved. The rest of its layer goes by segments.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from k3train.model.attnres import Residuals
from k3train.model.cache import Cache, Carry
from k3train.model.kda import Kda
from k3train.model.layer import Layer
from k3train.model.mla import Mla
from k3train.model.packing import Packing
from k3train.model.views import in_pieces, joined
from k3train.ops.kda import TAPS, StateScan
from k3train.ops.linear import linears

Step = Callable[[Layer, Residuals, Packing], Sequence[Tensor]]  # on one segment; each result has a row for each token


def recomputed(layer: Layer, segment: int | None, residuals: Residuals, packing: Packing) -> Residuals:
    sources, attended, carry = residuals.settled(), [], None
    size = segment or max(len(packing.first), 1)
    segments = max(-(-len(packing.first) // size), 1)
    sweep = partial(_sweep, layer, sources, packing, size)
    if isinstance(layer.mixer, Mla):
        (q, kv), _ = sweep(_compress)
        attended = layer.mixer.attend(q, kv, packing, groups=segments)
    elif segments > 1 and packing.context.state_scan:
        carry = _from_earlier_ranks(layer, sources, packing, size)
    (running,), _ = sweep(_whole_layer, carry, attended)
    return Residuals((*(sources if layer.opens_block else sources[:-1]), running))


def _whole_layer(layer: Layer, residuals: Residuals, packing: Packing) -> Sequence[Tensor]:
    """The running sum is settled here, so that the next layer saves one tensor instead of two."""
    return Layer.forward(layer, residuals, packing).settled()[-1:]


def _compress(layer: Layer, residuals: Residuals, packing: Packing) -> Sequence[Tensor]:
    mla = cast(Mla, layer.mixer)
    return linears(layer.before_mixer(residuals)[0], [mla.q_down, mla.kv_down], thin=2)


def _carry_only(layer: Layer, residuals: Residuals, packing: Packing) -> Sequence[Tensor]:
    layer.mixer(layer.before_mixer(residuals)[0], packing)
    return ()


def _sweep(
    layer: Layer, sources: Sequence[Tensor], packing: Packing, size: int, step: Step,
    carry: Carry | None = None, attended: Sequence[Tensor] = (),
) -> tuple[list[Tensor], Any]:  # fmt: skip
    """The step's results over all segments, and what KDA carries out of the last."""
    count, results = len(sources), []

    # Tensors come in as arguments, never by closure: those are what `checkpoint` saves, and what can be offloaded.
    def run(start: int, state: Any, halo: Tensor | None, *pieces: Tensor) -> tuple[Sequence[Tensor], Carry | None]:
        carries: dict[nn.Module, Carry] = {} if halo is None else {layer.mixer: Carry(state, halo)}
        cache = Cache(lambda *_: joined(pieces[count:], 1), carries)
        return step(layer, Residuals(pieces[:count]), packing.piece(start, size, cache)), carries.get(layer.mixer)

    for index, pieces in enumerate(zip(*(in_pieces(x, size) for x in (*sources, *attended)), strict=True)):
        result, carry = checkpoint(
            run, index * size, *(carry or (None, None)), *pieces,
            use_reentrant=False, preserve_rng_state=False, context_fn=lambda: (nullcontext(), _uncounted(layer)),
        )  # fmt: skip
        results.append(result)
    return [joined(pieces) for pieces in zip(*results, strict=True)], carry


@contextmanager
def _uncounted(layer: nn.Module) -> Iterator[None]:
    """The second pass must not count its tokens again. Nothing else in a layer depends on its mode."""
    training = layer.training
    layer.eval()
    try:
        yield
    finally:
        layer.train(training)


def _from_earlier_ranks(layer: Layer, sources: Sequence[Tensor], packing: Packing, size: int) -> Carry:
    """What enters this rank's shard under context parallelism, found without waiting for any rank's segments.

    One sweep of the mixer composes the segments' maps of the state, and the ranks scan those. A second one leads to the
    outgoing state, which is how the later ranks' gradient finds its way into this shard.
    """
    tokens, context, maps = len(packing.first), packing.context, []
    scan: Any = context.state_scan

    def note(transition: Tensor, offset: Tensor, reverse: bool) -> Tensor:
        maps.append((transition, offset))
        return torch.zeros_like(offset)

    def mix(start: int, stop: int, carry: Carry) -> Any:
        piece = packing.piece(start, stop - start)
        return _sweep(layer, [x[start:stop] for x in sources], piece, size, _carry_only, carry)[1]

    nothing = sources[0].new_zeros(TAPS - 1, len(cast(Kda, layer.mixer).conv))
    halo = entering = context.halo(mix(tokens + 1 - TAPS, tokens, Carry(None, nothing)).halo, TAPS - 1)
    with torch.no_grad():
        for start in range(0, tokens, size):
            halo = mix(start, min(start + size, tokens), Carry(note, halo)).halo
            if len(maps) > 1:
                (early, early_offset), (late, late_offset) = maps
                maps[:] = [(late @ early, late_offset.baddbmm(late, early_offset))]
        transition, offset = maps.pop()
        incoming = scan(transition, offset, False)
    outgoing = _sweep(layer, sources, packing, size, _carry_only, Carry(incoming, entering))[1].state
    return Carry(_Relay.apply(outgoing, incoming, transition, scan), entering)


class _Relay(torch.autograd.Function):
    """Gives the incoming state. Backward sends its gradient to the earlier ranks, and receives the outgoing state's."""

    @staticmethod
    def forward(ctx: Any, outgoing: Tensor, incoming: Tensor, transition: Tensor, scan: StateScan) -> Tensor:
        ctx.transition, ctx.scan = transition, scan
        return incoming.clone()

    @staticmethod
    def backward(ctx: Any, d_incoming: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.scan(ctx.transition.mT, d_incoming, True), None, None, None
