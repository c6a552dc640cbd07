"""The counts of a graph: their values on the device, and what is known and claimed of them.

Each mask has one symbol of its own, whatever torch's ShapeEnv has made of its count. A claim is
something that tracing took for granted. It is proved from what eager code requires anyway, or
asserted on the device, or the reason to refuse the selection.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor

from torchmask._compat import dynamo, symbols
from torchmask._compile.notes import USE_PACK, Refusal

_MOST_TRIALS = 500
_PIECEWISE_LINEAR = {"Equality", "LessThan", "Add", "Mul", "Min", "Max", "FloorDiv"}


def _extreme(on_tensors: Any, clamp: str, on_sizes: Any) -> Callable[[Any, Any], Any]:
    def choose(a: Any, b: Any) -> Any:
        a, b = (a, b) if isinstance(a, Tensor) else (b, a)
        if isinstance(b, Tensor):
            return on_tensors(a, b)
        return a.clamp(**{clamp: b}) if isinstance(a, Tensor) else on_sizes(a, b)

    return choose


def _as_float(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) else torch.sym_float(value)


_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], lambda a, b: _as_float(a) / _as_float(b)),
    "Max": _extreme(torch.maximum, "min", torch.sym_max),
    "Min": _extreme(torch.minimum, "max", torch.sym_min),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "And": operator.and_,
    "Or": operator.or_,
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "ToFloat": _as_float,
    "Not": operator.invert,
    "Abs": abs,
    "Identity": lambda value: value,
    "TruncToInt": lambda value: value.long(),
    "FloorToInt": lambda value: value.floor().long(),
    "CeilToInt": lambda value: value.ceil().long(),
    "RoundToInt": lambda value: value.round().long(),
    **{f"OpaqueUnaryFn_{name}": getattr(torch, name) for name in ("sqrt", "exp", "log", "log2")},
}


def _holds_for_every_value(fact: Any, ranges: dict[Any, tuple[Any, Any]]) -> bool:
    """Two formulas for the length of a slice. Past their constants, both repeat a pattern."""
    functions = {type(each).__name__ for each in sympy.preorder_traversal(fact) if each.args}
    limit = 4 * math.prod(abs(int(each)) + 1 for each in fact.atoms(sympy.Integer))
    is_linear = functions <= _PIECEWISE_LINEAR and all(
        sum(not factor.is_Integer for factor in each.args) == 1 for each in fact.atoms(sympy.Mul)
    )
    if len(fact.free_symbols) != 1 or not is_linear or limit > _MOST_TRIALS:
        return False
    (symbol,) = fact.free_symbols
    lowest = ranges[symbol][0]
    return lowest is not None and all(
        fact.xreplace({symbol: sympy.Integer(lowest + n)}) is sympy.true for n in range(limit)
    )


class Counts:
    def __init__(self) -> None:
        self.sizes: dict[Any, Any] = {}  # the graph's own symbolic inputs
        self.values: dict[Any, Tensor] = {}  # of our symbols, as 0-dim tensors
        self.most: dict[Any, Any] = {}  # of our symbols, where known
        self.meanings: dict[Any, Any] = {}  # of the ShapeEnv's symbols, in ours
        self.required: set[Any] = set()
        self._least: dict[Any, int] = {}
        self._least_for_torch: dict[Any, int] = {}

    def new(self, value: Tensor, most: Any = None) -> Any:
        """A symbol for a number on the device. Only a count has an upper bound."""
        kind = {"real": True} if value.is_floating_point() else {"integer": True}
        kind |= {} if most is None else {"nonnegative": True}
        symbol = sympy.Symbol(f"count{len(self.values)}", **kind)
        self.values[symbol] = value
        if most is not None:
            self.most[symbol] = most
        return symbol

    def translate(self, traced: Any) -> Any:
        """A traced size, number or condition, in our symbols."""
        found = symbols.expression(traced)
        if symbols.counts_in(found) - set(self.meanings):
            raise Refusal("a size here depends on data in a way that has no rule", USE_PACK)
        return found.xreplace(self.meanings)

    def evaluate(self, formula: Any) -> Any:
        """A tensor if `formula` has a count in it, and otherwise a number or a size."""
        if formula in (sympy.true, sympy.false):
            return bool(formula)
        if formula.is_number:
            return int(formula) if formula.is_Integer else float(formula)
        if formula.is_Symbol:
            return self.values[formula] if formula in self.values else self.sizes[formula]
        name = type(formula).__name__
        if name == "Piecewise":
            (first, condition), *rest = (each.args for each in formula.args)
            return torch.where(*map(self.evaluate, (condition, first, sympy.Piecewise(*rest))))
        operands = [self.evaluate(each) for each in formula.args]
        if name in _UNARY:
            return _UNARY[name](*operands)
        if name not in _FOLDS:
            raise Refusal(f"a count goes through {name}", "Use mask.sum(), which is a tensor.")
        if any(isinstance(each, float) for each in operands) or (
            name == "Pow" and formula.exp.is_negative
        ):
            operands = [each.double() if isinstance(each, Tensor) else each for each in operands]
        return functools.reduce(_FOLDS[name], operands)

    def slots_for(self, length: Any) -> Any:
        """The most that `length` can be."""
        own = length.free_symbols & set(self.values)
        if own <= set(self.most):
            most = {each: symbols.expression(self.most[each]) for each in own}
            terms = sympy.Add.make_args(sympy.expand(length))
            if length.is_polynomial(*own) and all(x.is_nonnegative or x.is_number for x in terms):
                return self.evaluate(length.xreplace(most))
        bound = symbols.value_range(length, self._ranges({}))[1]
        if not bound.is_Integer:
            raise Refusal("a size here depends on data and has no upper bound", USE_PACK)
        return max(int(bound), 1)

    def check(self, fact: Any, message: str) -> None:
        if not self.proves(fact):
            holds = self.evaluate(fact)
            if not isinstance(holds, Tensor):
                raise Refusal(f"this always fails: {message}", "")
            dynamo.assert_on_device(holds, f"torchmask: {message}")

    def require(self, fact: Any, message: str) -> None:
        """Asserts what eager code would raise an error for. It may then prove a claim."""
        self.check(fact, message)
        self.required.add(fact.canonical if fact.is_Relational else fact)
        if isinstance(fact, sympy.GreaterThan) and fact.lhs in self.values and fact.rhs.is_Integer:
            self._least[fact.lhs] = max(self._least.get(fact.lhs, 0), int(fact.rhs))

    def tolerate_nothing_in(self, length: Any) -> None:
        """For a rule that is right on an empty selection, though torch's tracing rules one out."""
        self._least_for_torch |= dict.fromkeys(length.free_symbols & set(self.most), 1)

    def proves(self, fact: Any, is_torchs: bool = False) -> bool:
        """`is_torchs` says that the claim arose inside torch, after the user's code had run."""
        if fact is sympy.true or (fact.is_Relational and fact.canonical in self.required):
            return True
        if isinstance(fact, sympy.And):
            return all(self.proves(each, is_torchs) for each in fact.args)
        if fact is sympy.false or any(not each.is_integer for each in fact.free_symbols):
            return False
        equal = {
            x.lhs: x.rhs for x in self.required if isinstance(x, sympy.Eq) and x.lhs in self.values
        }
        if equal and fact.xreplace(equal) is sympy.true:
            return True
        ranges = self._ranges(self._least_for_torch if is_torchs else {})
        if symbols.value_range(fact, ranges)[0] is sympy.true:
            return True
        if isinstance(fact, sympy.LessThan) and fact.lhs in self.most:
            return bool(
                (fact.rhs - symbols.expression(self.most[fact.lhs])).expand().is_nonnegative
            )
        return _holds_for_every_value(fact, ranges)

    def _ranges(self, least: dict[Any, int]) -> dict[Any, tuple[Any, Any]]:
        ranges: dict[Any, tuple[Any, Any]] = dict.fromkeys(self.sizes, (1, None))
        for symbol in self.values:
            most = self.most.get(symbol)
            lowest = max(self._least.get(symbol, 0), least.get(symbol, 0))
            if symbol.is_integer:
                highest = max(most, lowest) if isinstance(most, int) else None
                ranges[symbol] = (
                    lowest if symbol in self.most else self._least.get(symbol),
                    highest,
                )
        return ranges
