"""What torch's ShapeEnv knows and assumes about sizes that depend on data. It imports sympy."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    free_unbacked_symbols,
)
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = ["FloorDiv", "Max", "Min"]

_NO_LIMIT = 2**62  # torch bounds every size by the range of int64
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(size: Any) -> Any:
    """Comparing SymInts would add a guard, and comparing their expressions does not."""
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def original_expression(size: Any) -> Any:
    """As it was before the ShapeEnv took one of its symbols to equal something else."""
    return size.node._expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def counts_in(value: Any) -> set[Any]:
    """The symbols that depend on data, in a traced value or an expression."""
    kinds = (torch.Tensor, sympy.Basic, *SYMBOLIC)
    dense = (x for x in tree_leaves(value) if getattr(x, "layout", torch.strided) == torch.strided)
    return {each for x in dense if isinstance(x, kinds) for each in free_unbacked_symbols(x)}


def hint(size: Any) -> int:
    """The value of a size in the example. It adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def value_range(of: Any, ranges: dict[Any, tuple[Any, Any]]) -> tuple[Any, Any]:
    """Where a symbol has no entry or an end is None, nothing is known."""
    unknown = ValueRanges.unknown_int()
    known = {
        symbol: ValueRanges(
            unknown.lower if low is None else low, unknown.upper if high is None else high
        )
        for symbol, (low, high) in ranges.items()
        if symbol in of.free_symbols
    }
    bounds = bound_sympy(of, known)
    return bounds.lower, bounds.upper


def assumptions(shape_env: Any) -> list[Any]:
    """What must hold of the counts for a trace to be right. Equalities that it has already used to
    replace a symbol are not among them."""
    found = [each.expr for group in shape_env.deferred_runtime_asserts.values() for each in group]
    for symbol, bounds in shape_env.var_to_range.items():
        if counts_in(symbol) and symbol.is_integer and symbol not in shape_env.replacements:
            found += [symbol >= bounds.lower] * bool(bounds.lower.is_Integer)
            found += [symbol <= bounds.upper] * bool(bounds.upper < _NO_LIMIT)
    return found


def current(shape_env: Any, fact: Any) -> Any:
    return shape_env.replace(fact)


def replacements(shape_env: Any) -> dict[Any, Any]:
    """Each count that has been taken to equal something else."""
    return {key: shape_env.replace(key) for key in shape_env.replacements if counts_in(key)}


def backward_node_name() -> str | None:
    """The name of the autograd node whose formula is being traced."""
    node = torch._C._current_autograd_node()
    return node.name() if node else None


@contextlib.contextmanager
def answering_guards(
    shape_env: Any, answer: Callable[[Any], tuple[bool, bool] | None]
) -> Iterator[None]:
    """Asks `answer` about each condition on a count that would end the trace. It returns the truth
    to go on with and whether that joins the assumptions, or None."""
    evaluate = shape_env._evaluate_expr

    def evaluate_or_ask(condition: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(condition, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            is_condition = (
                isinstance(condition, sympy.logic.boolalg.Boolean) and not condition.is_Symbol
            )
            given = answer(shape_env.replace(condition)) if is_condition else None
            if given is None:
                raise
            if given[1]:
                assumed = condition if given[0] else sympy.Not(condition)
                shape_env.guard_or_defer_runtime_assert(assumed, "assumed by torchmask")
            return sympy.true if given[0] else sympy.false

    shape_env._evaluate_expr = evaluate_or_ask
    try:
        yield
    finally:
        del shape_env._evaluate_expr


def assume(condition: Any) -> None:
    torch._check(condition)


def has_counts(shape_env: Any) -> bool:
    return any(map(counts_in, shape_env.var_to_range))


def is_guard_on_a_count(error: BaseException) -> bool:
    return isinstance(error, GuardOnDataDependentSymNode)


def is_lost_count(error: BaseException) -> bool:
    """As in x[mask, index[mask]], where tracing makes a count that no result has, or under vmap,
    which cannot read one."""
    unreadable = "Batching rule not implemented for aten::sym_size" in str(error)
    return unreadable or isinstance(error, PendingUnbackedSymbolNotFound)
