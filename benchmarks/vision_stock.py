"""The peer of the vision benchmark: the same tower on torch.compile and stock attention, with bf16 gradients."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from k3train.model.patches import Patches
from k3train.model.vision import EPS, PROJECTOR_EPS, Vision

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # each [patches, heads, channels]
compiled_flex = torch.compile(flex_attention, dynamic=False)


def varlen(sizes: Tensor, device: torch.device) -> Attend:
    """FlashAttention 2 over the packed items, which is what the released code calls."""
    edges, longest = F.pad(sizes.cumsum(0), (1, 0)).to(device, torch.int32), int(sizes.max())
    return partial(varlen_attn, cu_seq_q=edges, cu_seq_k=edges, max_q=longest, max_k=longest)


def flex(sizes: Tensor, device: torch.device) -> Attend:
    item = torch.repeat_interleave(sizes).to(device)
    mask = create_block_mask(lambda b, h, q, k: item[q] == item[k], None, None, len(item), len(item), device)
    return lambda *qkv: compiled_flex(*map(_heads_first, qkv), block_mask=mask)[0].transpose(0, 1)


def cudnn(sizes: Tensor, device: torch.device) -> Attend:
    """A call for each item. cuDNN builds a plan for each size that it has not met."""

    def attend(*qkv: Tensor) -> Tensor:
        items = zip(*(x.split(sizes.tolist()) for x in qkv), strict=True)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.cat([F.scaled_dot_product_attention(*map(_heads_first, x))[0].transpose(0, 1) for x in items])

    return attend


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def tower(vision: Vision, pixels: Tensor, grids: Tensor, attend: Attend) -> Tensor:
    """On the weights of our modules, and with our few operations before and after the blocks."""
    tower, projector, config = vision.tower, vision.projector, vision.tower.config
    patches = Patches(grids, pixels.device, torch.float32)
    x, update = tower.embed(pixels.flatten(1).to(tower.patch.dtype), patches)
    turns = torch.view_as_real(patches.turns(config.head_dim))
    for block in tower.blocks:
        x, *qkv = _before_attention(x, update, block.attention_gain, block.qkv, turns)
        x, update = _after_attention(x, attend(*qkv).flatten(1), block.out, block.mlp_gain, block.up, block.down)
    cells = patches.pooling()(_norm(x + update, tower.gain, EPS)).to(x.dtype).view(-1, len(projector.up))
    return _norm(F.gelu(cells @ projector.up.T) @ projector.down.T, projector.gain, PROJECTOR_EPS)


@torch.compile(dynamic=False)
def _before_attention(x: Tensor, update: Tensor, gain: Tensor, qkv: Tensor, turns: Tensor) -> tuple[Tensor, ...]:
    def rotated(y: Tensor) -> Tensor:
        (a, b), (cos, sin) = y.unflatten(2, (-1, 2)).unbind(3), turns[:, None].unbind(3)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], 3).flatten(2).to(y.dtype)

    x = x + update
    q, k, v = (_norm(x, gain, EPS) @ qkv.T).unflatten(1, (3, -1, 2 * turns.shape[1])).unbind(1)
    return x, rotated(q), rotated(k), v


@torch.compile(dynamic=False)
def _after_attention(
    x: Tensor, mixed: Tensor, out: Tensor, gain: Tensor, up: Tensor, down: Tensor
) -> tuple[Tensor, Tensor]:
    x = x + mixed @ out.T
    return x, F.gelu(_norm(x, gain, EPS) @ up.T, approximate="tanh") @ down.T


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)
