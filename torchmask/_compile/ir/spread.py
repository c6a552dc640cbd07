"""Indices for the slots of a scatter that have nothing to write.

Were they all the same, a GPU's atomics would queue at one address, and ATen's deterministic kernel
would go through them one by one. On the CPU one address is the fastest.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def round_robin(shape: Sequence[Any], sizes: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Coordinates within `sizes`, each of `shape`. None repeats until all have been used."""
    rest, found = torch.arange(math.prod(shape), device=device).view(shape), []
    for size in reversed(sizes):
        found.append(rest % size)
        rest = rest // size
    return found[::-1]


def round_robin_along(index: Tensor, dim: int, size: Any) -> Tensor:
    """For the index of a scatter along `dim`, with which the result broadcasts."""
    shape = [length if each == dim % index.dim() else 1 for each, length in enumerate(index.shape)]
    return round_robin(shape, [size], index.device)[0].to(index.dtype)
