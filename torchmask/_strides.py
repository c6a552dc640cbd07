"""The order of a tensor's dimensions in memory, from the outermost to the innermost."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def unpermuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """Undoes `permute(order)`."""
    return x.movedim(tuple(range(len(order))), tuple(order))


def dense_in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x.contiguous()
    return unpermuted(x.permute(*order).contiguous(), order)


def dense_strides(sizes: Sequence[Any], order: Sequence[int]) -> list[Any]:
    strides, step = [1] * len(sizes), 1
    for dim in reversed(order):
        strides[dim], step = step, step * torch.sym_max(sizes[dim], 1)
    return strides
