"""Turns on Triton's interpreter where there is no GPU. Import it before any kernel is defined."""

import os
from dataclasses import replace

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder

    splat = InterpreterBuilder.create_splat

    def splat_keeping_truth(builder, shape, scalar):
        """The interpreter types a comparison like its operands, and from 3.9 on refuses such a scalar as a mask."""
        return splat(builder, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_keeping_truth

    call, patched = InterpretedFunction.__call__, set()

    def call_patching_once(function, *args, **kwargs):
        """The interpreter patches the whole language again for each call within a kernel: a third of its time."""
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call_patching_once
    # It would compute each integer's overflow check, and then drop it.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
