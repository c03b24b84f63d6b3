"""Muon's orthogonalisation: five Newton-Schulz steps on each block."""

import torch
from torch import Tensor

from k3train.ops.muon import gram
from k3train.ops.precision import wide_dtype

A, B, C = 3.4445, -4.7750, 2.0315
STEPS = 5
CHUNK = 1 << 27  # elements at a time, which bounds the working memory


def orthogonalise_(blocks: Tensor) -> None:
    """Push every singular value of each block of [n, rows, columns] towards 1, in place."""
    blocks = blocks.mT if blocks.shape[1] > blocks.shape[2] else blocks
    for chunk in blocks.split(max(CHUNK // blocks.shape[1:].numel(), 1)):
        # The first step also scales each block to norm 1, through its coefficients.
        x, norms = chunk, torch.linalg.vector_norm(chunk, dim=(1, 2), keepdim=True, dtype=wide_dtype(chunk.dtype))
        for step, unit in enumerate([1 / (norms + 1e-7), *[1.0] * (STEPS - 1)], 1):
            # A + B G + C G^2 with the square completed: both products are then symmetric.
            polynomial = gram(gram(x, unit * unit, B / (2 * C)), C * unit, (A - B * B / (4 * C)) * unit)
            x = torch.bmm(polynomial, x, out=chunk if step == STEPS else None)
