"""What tracing may assume about a count, and what Python may do with one.

An assumption only lets the trace go on. The fixed-shape pass later proves it, asserts it or refuses
the selection. A guess is never asserted, since eager code may run without it. By default only an
operator gets an assumption: Python could act on it, and so lead to the very code that proves it.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.dynamo.variables import Variable
from torchmask._compat.graphs import symbols
from torchmask._compat.graphs.shapes import statically_known_true
from torchmask._compat.graphs.symbols import Answer
from torchmask._compile.ir.domains import TO_INTEGERS, domain_of
from torchmask._compile.operators.table import RIGHT_FOR_ANY_COUNT

# These test for counts of 0 and 1 only to raise an error. Under static=True, an empty selection
# never reaches those tests of a norm.
_ASK_ONLY_TO_RAISE = {"batch_norm", "instance_norm", "group_norm", "gradient", "pad"}
_OF_SLICES = (symbols.Max, symbols.Min, symbols.FloorDiv)
_ORDINARY_LENGTHS = (2, 3, 2**30)


def that_counts_are_equal(condition: Any) -> Answer | None:
    counts = symbols.counts_in(condition)
    compares_counts = (
        isinstance(condition, (sympy.Eq, sympy.Ne))
        and all(map(symbols.counts_in, condition.args))
        and len(counts) > 1
        and all(each.is_integer for each in counts)
    )
    return Answer(isinstance(condition, sympy.Eq), is_assumption=True) if compares_counts else None


def _outermost_slices(formula: Any) -> Iterator[Any]:
    if isinstance(formula, _OF_SLICES):
        yield formula
    else:
        yield from (found for each in formula.args for found in _outermost_slices(each))


def _truth_for_ordinary(condition: Any, lengths: set[Any]) -> bool | None:
    """If it is the same for all ordinary values of `lengths`."""
    others = condition.free_symbols - symbols.counts_in(condition)
    sizes = dict.fromkeys(others, sympy.Integer(2))
    truths = {
        condition.xreplace(sizes | dict.fromkeys(lengths, sympy.Integer(length)))
        for length in _ORDINARY_LENGTHS
    }
    return sympy.true in truths if truths in ({sympy.true}, {sympy.false}) else None


def answer_for_an_operator(condition: Any, asker: str) -> Answer | None:
    """Takes two counts to be equal, and any length to be more than 1."""
    counts = symbols.counts_in(condition)
    if answer := that_counts_are_equal(condition):
        return answer
    if not all(each.is_integer for each in counts):
        return None
    # The length of a slice counts as one number, since s[1:] has 1 element where s has 2.
    condition = condition.canonical if condition.is_Relational else condition
    is_on_a_slice = (
        condition.is_Relational and condition.rhs in (0, 1) and condition.has(*_OF_SLICES)
    )
    truth = _truth_for_ordinary(condition, {condition.lhs} if is_on_a_slice else counts)
    if truth is None and len(slices := set(_outermost_slices(condition))) == 1:
        truth = _truth_for_ordinary(condition, slices)  # as for `length - correction <= 0`
    if truth is None:
        return None
    is_assumption = asker not in RIGHT_FOR_ANY_COUNT
    is_a_guess = is_assumption and asker not in _ASK_ONLY_TO_RAISE
    return Answer(truth, is_assumption, is_a_guess)


_COMPARISONS = {getattr(operator, name) for name in ("eq", "ne", "ge", "gt", "le", "lt")}
_NEVER_FAILING = {
    *(getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pos", "abs", "not_")),
    *(getattr(operator, name) for name in ("iadd", "isub", "imul", "and_", "or_", "index")),
    *(getattr(torch, f"sym_{name}") for name in ("max", "min", "float", "int", "sum", "not")),
    *(math.floor, math.ceil, math.trunc, round, abs),
}


_SUMS = (operator.add, operator.iadd, operator.sub, operator.isub)
_PRODUCTS = (operator.mul, operator.imul)
_KEEP_THE_DIGITS = (
    operator.neg,
    operator.pos,
    operator.abs,
    abs,
    torch.sym_float,
    float,
    "__abs__",
)
_ROUNDED_DIVISIONS = (operator.floordiv, operator.ifloordiv)
_DECIDING = {*_COMPARISONS, *TO_INTEGERS, *_ROUNDED_DIVISIONS}


def _floats_in(node: Node) -> Iterator[Node]:
    """Its operands that are made from a count, behind any step that sympy sees through."""
    for each in node.all_input_nodes:
        if type(value := example_of(each)) is torch.SymFloat and symbols.counts_in(value):
            yield from _floats_in(each) if each.target in _KEEP_THE_DIGITS else [each]


def _is_regrouped(node: Node) -> bool:
    inner = [each.target for each in _floats_in(node)]
    if node.target in _SUMS:
        has_two_terms = len(sympy.Add.make_args(symbols.expression(example_of(node)))) == 2
        return any(each in _SUMS for each in inner) or (bool(inner) and not has_two_terms)
    return node.target in _PRODUCTS and any(each in (*_SUMS, *_PRODUCTS) for each in inner)


def decides_on_a_regrouped_float(node: Node) -> bool:
    """`int(n * 0.7 * 10)` is 20 for n = 3, but sympy makes `7.0 * n` of the float. And
    `n // 0.1` is 29, but the floor of the quotient is 30."""
    if node.target in _ROUNDED_DIVISIONS:
        divisor = example_of(node.args[1])
        if type(divisor) is float and not divisor.is_integer() and math.frexp(divisor)[0] != 0.5:
            return isinstance(example_of(node.args[0]), symbols.SYMBOLIC)
    pending, seen = list(_floats_in(node)) if node.target in _DECIDING else [], set()
    while pending:
        seen.add(outer := pending.pop())
        if _is_regrouped(outer):
            return True
        pending += set(_floats_in(outer)) - seen
    return False


def _are_numbers(operands: list[Any]) -> bool:
    return all(isinstance(each, (*symbols.SYMBOLIC, int, float)) for each in operands)


def is_python_on_numbers(node: Node, operands: list[Any]) -> bool:
    """As `not len(s)` is. It is a node, but no operator."""
    name = getattr(node.target, "__name__", "")
    is_pythons = name.startswith("sym_") or getattr(operator, name, None) is node.target
    return is_pythons and _are_numbers(operands)


def is_visible_arithmetic(node: Node, operands: list[Any]) -> bool:
    """Whether `node` is Python on numbers whose result, or whose error, could show a count."""
    if not _are_numbers(operands):
        return False
    if node.target in _COMPARISONS:  # as in `assert x[m].shape == y[m].shape`
        return len(set(map(symbols.original_expression, operands))) > 1
    if is_defined := domain_of(node):
        return not statically_known_true(is_defined(*operands))
    makes_a_tensor = getattr(torch, getattr(node.target, "__name__", ""), None) is node.target
    return node.target not in _NEVER_FAILING and not makes_a_tensor


def counts_compared_by_identity(operands: list[Variable]) -> set[Any]:
    """Dynamo takes an `is` between two numbers of one type to be false, without a guard."""
    numbers = [example_of(variables.number_node_of(each)) for each in operands]
    counts = symbols.original_counts_in(numbers)
    return counts if counts and len(set(map(variables.type_of, operands))) == 1 else set()
