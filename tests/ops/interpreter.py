"""Turns on Triton's interpreter where there is no GPU. Import it before any kernel is defined."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_keeping_truth(builder, shape, scalar):
        """The interpreter types a comparison like its operands, and from 3.9 on refuses such a scalar as a mask."""
        return splat(builder, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_keeping_truth
