"""One folder per operation: `reference.py` is plain torch, `kernel.py` the same functions on Triton kernels."""
