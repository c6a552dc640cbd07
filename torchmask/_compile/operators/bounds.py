"""Upper bounds of an integer that is read from a tensor, from the operators that made it.

A bound is a formula in the sizes of inputs. None means that there is none, or that a value could be
negative, which a later product would turn into a large one.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.graphs import symbols
from torchmask._compat.runtime import trees
from torchmask._compile.ir.counts import Counts
from torchmask._compile.ir.proofs import Prover

_MOST_STEPS = 24
_EXACT = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)


@dataclass(frozen=True)
class Bounding:
    """A search back through the graph. It is given to the bound of each operator on its way."""

    counts: Counts
    bound_of: Callable[[Any], "Bound | None"]  # an operator's
    may_be_negative: bool = False
    steps_left: int = _MOST_STEPS

    def of(self, value: Any, may_be_negative: bool | None = None) -> Any:
        """For a node or a number. By default, it may be negative if the result may."""
        negative = self.may_be_negative if may_be_negative is None else may_be_negative
        traced = value.meta.get("val") if isinstance(value, Node) else value
        if isinstance(traced, (int, float, *symbols.SYMBOLIC)):
            return self._of_number(traced, negative)
        first = next(iter(trees.tree_leaves(traced)), None)
        if not isinstance(first, Tensor) or first.dtype not in _EXACT:
            return None
        if first.dtype == torch.bool:
            return sympy.Integer(1)
        if value.target is operator.getitem:  # only operators that split have a bound for this
            value = value.args[0]
        bound = self.bound_of(value.target) if self.steps_left else None
        further = dataclasses.replace(
            self, may_be_negative=negative, steps_left=self.steps_left - 1
        )
        return bound and bound(further, value)

    def _of_number(self, number: Any, may_be_negative: bool) -> Any:
        formula, prover = self.counts.translate(number), Prover(self.counts, set())
        if formula.is_number:
            is_usable = formula.is_finite and (may_be_negative or formula >= 0)
            return sympy.ceiling(formula) if is_usable else None
        is_usable = formula.is_integer and (may_be_negative or prover.proves(formula >= 0))
        return prover.upper_bound(formula) if is_usable else None


Bound = Callable[[Bounding, Node], Any]


def combined(operation: Any, bounds: Iterable[Any]) -> Any:
    bounds = list(bounds)
    return None if None in bounds else operation(*bounds)


def of_operand(position: int) -> Bound:
    """For an operator whose values are among those of one operand."""
    return lambda search, node: search.of(node.args[position])


KEEPS_VALUES = of_operand(0)
