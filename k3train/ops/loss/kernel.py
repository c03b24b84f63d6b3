"""The logits, then cross-entropy and its gradient in one pass over each row. The caller divides by softmax's sum."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops import fp8
from k3train.ops.loss import reference

HEADROOM = tl.constexpr(20.0)  # how far a logit may pass the row's shift before what was written is scaled down


def projection(head: Tensor) -> Callable[[Tensor], Tensor]:
    if not fp8.suits(head):
        return reference.projection(head)
    quantised = fp8.quantise(head)
    return lambda x: fp8.product(fp8.quantise(x), quantised)


def cross_entropy_(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    tokens, vocab = logits.shape
    losses, factors = (logits.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    block = min(triton.next_power_of_2(vocab), 8192)
    _cross_entropy[(tokens,)](
        logits, labels.contiguous(), losses, factors, vocab, block, num_warps=max(block // 1024, 1)
    )
    return losses, factors


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, label, columns = logits + token * VOCAB, tl.load(labels + token), tl.arange(0, BLOCK)
    target = tl.load(row + tl.maximum(label, 0)).to(tl.float32)
    tl.debug_barrier()  # every thread has read the target before any overwrites it
    shift, total = -float("inf"), 0.0
    for start in range(0, VOCAB, BLOCK):
        x = tl.load(row + start + columns, start + columns < VOCAB, -float("inf")).to(tl.float32)
        peak = tl.max(x)
        if peak > shift + HEADROOM:
            fade = tl.exp(shift - peak)
            for earlier in range(0, start, BLOCK):
                tl.store(row + earlier + columns, fade * tl.load(row + earlier + columns).to(tl.float32))
            shift, total = peak, fade * total
        powers = tl.exp(x - shift)
        tl.store(row + start + columns, powers, start + columns < VOCAB)
        total += tl.sum(powers)
    tl.debug_barrier()
    tl.store(row + label, tl.exp(target - shift) - total, label >= 0)
    tl.store(losses + token, tl.where(label >= 0, tl.log(total) - (target - shift), 0.0))
    tl.store(factors + token, tl.where(label >= 0, 1 / total, 0.0))
