"""What the kernels need to know of the GPU to pick their tiles."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    hopper: bool  # tiles are tuned for Hopper; other cards get ones that fit 99 KB of shared memory
    processors: int


ASSUMED = Card(hopper=True, processors=132)  # when kernels are interpreted, or compiled without a GPU


def card(device: torch.device) -> Card:
    return _query(device) if device.type == "cuda" else ASSUMED


@cache
def _query(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major == 9, properties.multi_processor_count)
