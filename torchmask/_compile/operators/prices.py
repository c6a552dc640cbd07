"""What an operator costs for each float32 element, in inductor's code on one CPU core.

A family gives a number from `python -m bench.operator_costs`, less the cost of reading and writing.
The prices that have a name here are estimates.
"""

import functools
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.graphs import symbols
from torchmask._compat.runtime import trees

FREE = 0.0
FUSED = 0.03  # a few instructions, or none
SLOW = 50.0  # of an operator without a price, which is then padded only when it is small
FOR_EACH_PRODUCT = 0.05


class Work(NamedTuple):
    elements: Any  # which may be symbolic
    nanoseconds: float  # for each
    is_generated: bool = True  # by inductor, so that the dtype and the width of a row matter


def tensors_of(*nodes: Node) -> list[Tensor]:
    """Their results that have fixed shapes."""
    values = trees.tree_leaves([node.meta.get("val") for node in nodes])
    return [each for each in values if isinstance(each, Tensor) and not symbols.counts_in(each)]


def largest_size(*nodes: Node) -> Any:
    """The most elements that one of their results has."""
    sizes: Any = {symbols.expression(each.numel()): each.numel() for each in tensors_of(*nodes)}
    return functools.reduce(torch.sym_max, sizes.values()) if sizes else 0


@dataclass(frozen=True)
class ForEachResult:
    """For an operator that reads no more of its operands than it needs."""

    nanoseconds: float

    def __call__(self, node: Node) -> Work:
        return Work(largest_size(node), self.nanoseconds)


class Spared(Flag):
    """The work of PyTorch's own kernel that padding spares."""

    NOTHING = 0
    SEARCHES = auto()  # a mask, for its positions
    WRITES_ALL = auto()  # of its result, however few elements change
