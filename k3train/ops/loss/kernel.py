"""Cross-entropy and its gradient in one Triton kernel. A program takes a row, whose second reading comes from cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def cross_entropy_(logits: Tensor, labels: Tensor) -> Tensor:
    tokens, vocab = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocab), 8192)
    _cross_entropy[(tokens,)](logits, labels.contiguous(), losses, vocab, block, num_warps=max(block // 512, 1))
    return losses


@triton.jit
def _cross_entropy(
    logits: tl.tensor, labels: tl.tensor, losses: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, label = logits + token * VOCAB, tl.load(labels + token)
    target = tl.load(row + tl.maximum(label, 0)).to(tl.float32)
    peak, total = -float("inf"), 0.0
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(row + columns, columns < VOCAB, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    log_total = peak + tl.log(total)
    tl.store(losses + token, tl.where(label >= 0, log_total - target, 0.0))
    tl.debug_barrier()  # every thread has read the target before any overwrites it
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(row + columns, columns < VOCAB, eviction_policy="evict_first").to(tl.float32)
        grad = tl.exp(x - log_total) - (columns == label).to(tl.float32)
        tl.store(row + columns, tl.where(label >= 0, grad, 0.0), columns < VOCAB, eviction_policy="evict_first")
