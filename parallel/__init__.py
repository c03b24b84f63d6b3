"""Parallelism over tensors, groups and callables. Nothing here knows of the model or the trainer."""
