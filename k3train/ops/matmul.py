"""Matrix products whose result is not rounded to bf16. cuBLAS has them; elsewhere the inputs are widened."""

import torch
from torch import Tensor

from k3train.ops.precision import wide_dtype, widen


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=wide_dtype(a.dtype)) if _mixed(a) else widen(a) @ widen(b)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.is_meta:  # a rehearsal; torch 2.11 has no meta version of the mixed product
        return
    if _mixed(a):
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(widen(a), widen(b))


def _mixed(a: Tensor) -> bool:
    return not a.is_cpu and a.dtype == torch.bfloat16
