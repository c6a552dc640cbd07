"""The counts of a joint graph, and how a formula over them is computed on the device.

Each mask has one symbol of our own. torch's ShapeEnv may have taken two counts to be equal, or one
to be a constant, and our symbols stay apart so that such an assumption can be checked.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat import symbols
from torchmask._compile.notes import USE_PACK, Refusal


def _extreme(on_tensors: Any, clamp: str, on_sizes: Any) -> Callable[[Any, Any], Any]:
    def choose(a: Any, b: Any) -> Any:
        a, b = (a, b) if isinstance(a, Tensor) else (b, a)
        if isinstance(b, Tensor):
            return on_tensors(a, b)
        return a.clamp(**{clamp: b}) if isinstance(a, Tensor) else on_sizes(a, b)

    return choose


def _as_float(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) else torch.sym_float(value)


def exact_quotient(a: Any, b: Any) -> Any:
    """In float64. On a GPU, ATen and inductor would multiply by the reciprocal of a constant, so
    the divisor is made to depend on the dividend."""
    a, b = _as_float(a), _as_float(b)
    if isinstance(a, Tensor) and not a.is_cpu:
        b = torch.where(a.isnan(), a, b)
    elif isinstance(b, Tensor) and not isinstance(a, Tensor):  # which would be a times 1 / b
        a = torch.full_like(b, a)
    return a / b


def _dividing(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Python's own division by zero has its check, and that of a decomposition is never read."""

    def safely(a: Any, b: Any) -> Any:
        if not isinstance(b, Tensor):
            return divide(a, b)
        return divide(a if isinstance(a, Tensor) else torch.full_like(b, a), b.where(b != 0, 1))

    return safely


_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], _dividing(operator.floordiv)),
    **dict.fromkeys(["Mod", "PythonMod"], _dividing(operator.mod)),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], exact_quotient),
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
    **{
        f"OpaqueUnaryFn_{name}": getattr(torch, name)
        for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tanh", "atan")
    },
}


class Counts:
    def __init__(self) -> None:
        self.sizes: dict[Any, Any] = {}  # the graph's own symbolic inputs, by their symbols
        self.meanings: dict[Any, Any] = {}  # the ShapeEnv's symbols, as formulas in ours
        # By our symbols:
        self.values: dict[Any, Tensor] = {}  # a 0-dim tensor
        self.origins: dict[Any, Node] = {}  # the node whose rule made it
        self.most: dict[Any, Any] = {}  # a count's upper bound; a number from item() has none

    def new(self, value: Tensor, origin: Node, most: Any = None) -> Any:
        """A symbol for a number on the device."""
        kind = {"real": True} if value.is_floating_point() else {"integer": True}
        kind |= {} if most is None else {"nonnegative": True}
        symbol = sympy.Symbol(f"count{len(self.values)}", **kind)
        self.values[symbol], self.origins[symbol] = value, origin
        if most is not None:
            self.most[symbol] = most
        return symbol

    def last_origin(self, formula: Any) -> Node | None:
        """The node after which `formula` can be computed. None if it has no count."""
        own = formula.free_symbols & set(self.origins)
        return max((self.origins[each] for each in own), default=None)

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
            reason = f"a count goes through {name.removeprefix('OpaqueUnaryFn_')}"
            raise Refusal(reason, "Use mask.sum(), which is a tensor.")
        if any(isinstance(each, float) for each in operands) or (
            name == "Pow" and formula.exp.is_negative
        ):
            operands = [each.double() if isinstance(each, Tensor) else each for each in operands]
        return functools.reduce(_FOLDS[name], operands)
