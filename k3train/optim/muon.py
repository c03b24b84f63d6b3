"""Muon's orthogonalisation: five Newton-Schulz steps on each block."""

import torch
from torch import Tensor

A, B, C = 3.4445, -4.7750, 2.0315
STEPS = 5
CHUNK = 1 << 27  # elements at a time, which bounds the working memory


def orthogonalise_(blocks: Tensor) -> None:
    """Push every singular value of each block of [n, rows, columns] towards 1, in place."""
    blocks = blocks.mT if blocks.shape[1] > blocks.shape[2] else blocks
    for chunk in blocks.split(max(CHUNK // blocks.shape[1:].numel(), 1)):
        x = chunk / (torch.linalg.vector_norm(chunk, dim=(1, 2), keepdim=True) + 1e-7)
        for step in range(1, STEPS + 1):
            # A + B G + C G^2 with the square completed: three plain products, and sums on the diagonal alone.
            gram = x @ x.mT
            gram.diagonal(dim1=1, dim2=2).add_(B / (2 * C))
            polynomial = torch.empty_like(gram).baddbmm_(gram, gram.mT, beta=0, alpha=C)
            polynomial.diagonal(dim1=1, dim2=2).add_(A - B * B / (4 * C))
            x = torch.bmm(polynomial, x, out=chunk if step == STEPS else None)
