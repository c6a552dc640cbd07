"""Removes the selections that the early rewrites have left without a reader.

Dynamo hangs its asserts about a count on the first selection that has it. That selection goes only
if the rewritten code enforces each of them itself. Otherwise the later stages judge them.
"""

import operator
from typing import Any

import sympy
import torch
from torch.fx import Node

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs import private_ops, symbols
from torchmask._compile.ir.calls import counts_in_shape

_ON_FORMULAS: dict[Any, Any] = {
    operator.eq: sympy.Eq,
    operator.ne: sympy.Ne,
    **{each: each for each in (operator.ge, operator.gt, operator.le, operator.lt)},
    **{each: each for each in (operator.mul, operator.add)},
}


def _only_feeds_asserts(node: Node) -> bool:
    return all(
        user.target is private_ops.SIZE_ASSERT
        or (user.target in _ON_FORMULAS and _only_feeds_asserts(user))
        for user in node.users
    )


def is_size_check(node: Node) -> bool:
    """Whether `node` takes the length of a selection only to assert something of it."""
    is_length = node.target is torch.ops.aten.sym_size.int and node.args[1] == 0
    return bool(is_length) and _only_feeds_asserts(node)


def _dependents(node: Node) -> set[Node]:
    return {each for user in node.users for each in (user, *_dependents(user))}


def _formula(value: Any, selections: list[Node], length: Any) -> Any:
    """What `value` is if each of `selections` has this length."""
    if isinstance(value, Node) and value.target in _ON_FORMULAS:
        return _ON_FORMULAS[value.target](*(_formula(x, selections, length) for x in value.args))
    if isinstance(value, Node) and is_size_check(value):
        return length if value.args[0] in selections else sympy.Dummy()
    return symbols.original_expression(example_of(value))


class UnreadSelections:
    def __init__(self) -> None:
        self._groups: list[list[Node]] = []  # the selections of each group have the same mask
        self._lengths: list[tuple[set[Any], Any]] = []  # counts, and a length that they must have

    def add(self, selections: list[Node], least: int = 0, exactly: Any = None) -> None:
        """`least` and `exactly` say what the code that replaces them enforces of their length."""
        if not selections:
            return
        self._groups.append(selections)
        spare = sympy.Dummy(integer=True, nonnegative=True)
        most = symbols.expression(example_of(selections[0].args[1]).numel())
        lengths = [least + spare, most - spare]
        lengths += [] if exactly is None else [symbols.expression(exactly)]
        counts = {count for each in selections for count in counts_in_shape(each)}
        self._lengths += [(counts, length) for length in lengths]

    def erase(self) -> None:
        for selections in self._groups:
            counts = {count for each in selections for count in counts_in_shape(each)}
            lengths = [length for its_counts, length in self._lengths if its_counts & counts]
            nodes = {node for each in selections for node in (each, *_dependents(each))}
            facts = [each.args[0] for each in nodes if each.target is private_ops.SIZE_ASSERT]
            if all(
                any(_formula(fact, selections, length) is sympy.true for length in lengths)
                for fact in facts
            ):
                for node in sorted(nodes, reverse=True):
                    node.graph.erase_node(node)
