"""Computes one of torch's formulas, from symbolic numbers or from 0-dim tensors."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
import torch.utils._sympy.functions as functions
from torch import Tensor
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torchmask._compat.runtime import trees

# The kinds of step that a formula may have, besides sympy's own.
WHOLE_DIVISIONS = functions.FloorDiv, functions.CleanDiv
REAL_DIVISIONS = functions.IntTrueDiv, functions.FloatTrueDiv
REMAINDERS = sympy.Mod, functions.Mod, functions.PythonMod
POWERS = sympy.Pow, functions.PowByNatural
MINIMA, MAXIMA = (sympy.Min, functions.Min), (sympy.Max, functions.Max)
SQUARE_ROOT = functions.OpaqueUnaryFn_sqrt
ROUNDINGS = (
    *(functions.ToFloat, functions.Identity, functions.TruncToInt),
    *(functions.FloorToInt, functions.CeilToInt, functions.RoundToInt),
)


class NoTensorForm(NotImplementedError):
    """Its argument names a step that cannot be done on tensors."""


class _OnNumbers(PythonReferenceAnalysis):
    identity = staticmethod(lambda number: number)
    int_truediv = staticmethod(operator.truediv)
    trunc_to_int = staticmethod(lambda number, dtype: math.trunc(number))
    round_to_int = staticmethod(lambda number, dtype: round(number))
    sin, cos, tanh, atan = (
        staticmethod(getattr(torch, f"_sym_{name}")) for name in ("sin", "cos", "tanh", "atan")
    )


def _extreme(of_two_tensors: Any, clamp: str) -> Callable[[Any, Any], Tensor]:
    def choose(a: Any, b: Any) -> Tensor:
        a, b = (a, b) if isinstance(a, Tensor) else (b, a)
        return of_two_tensors(a, b) if isinstance(b, Tensor) else a.clamp(**{clamp: b})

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


def _in_float64(name: str) -> Callable[[Tensor], Tensor]:
    return lambda value: getattr(torch, name)(value.double())


def _power(base: Any, exponent: Any) -> Any:
    return (_as_float(base) if type(exponent) is int and exponent < 0 else base) ** exponent


def _first_that_holds(*pieces: tuple[Any, Any]) -> Any:
    (value, condition), *rest = pieces
    return torch.where(condition, value, _first_that_holds(*rest)) if rest else value


# By the names under which sympy_interp asks for them.
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "abs", "and_", "or_")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "ge", "gt", "le", "lt")},
    **{name: _in_float64(name) for name in ("sqrt", "exp", "log", "log2")},
    **{name: _in_float64(name) for name in ("sin", "cos", "tanh", "atan")},
    "not_": operator.invert,
    **dict.fromkeys(["pow", "pow_by_natural"], _power),
    "floordiv": _dividing(operator.floordiv),
    **dict.fromkeys(["mod", "python_mod"], _dividing(operator.mod)),
    **dict.fromkeys(["truediv", "int_truediv"], exact_quotient),
    "maximum": _extreme(torch.maximum, "min"),
    "minimum": _extreme(torch.minimum, "max"),
    "identity": lambda value: value,
    "to_dtype": Tensor.to,
    "trunc_to_int": Tensor.to,
    "floor_to_int": lambda value, dtype: value.floor().to(dtype),
    "ceil_to_int": lambda value, dtype: value.ceil().to(dtype),
    "round_to_int": lambda value, dtype: value.round().to(dtype),
    "piecewise": _first_that_holds,
}


def _take_step(name: str, *operands: Any) -> Any:
    if name == "expr_cond_pair":
        return operands
    if not any(isinstance(each, Tensor) for each in trees.tree_leaves(operands)):
        return getattr(_OnNumbers, name)(*operands)
    if name not in _ON_TENSORS:
        raise NoTensorForm(name)
    if any(isinstance(each, (float, torch.SymFloat)) for each in operands):
        operands = tuple(x.double() if isinstance(x, Tensor) else x for x in operands)
    return _ON_TENSORS[name](*operands)


class _Steps:
    def __getattr__(self, name: str) -> Any:
        if name == "sym_sum":  # without it, a sum is taken two terms at a time
            raise AttributeError(name)
        return functools.partial(_take_step, name)


def evaluate(formula: Any, values: Any) -> Any:
    """`values` maps each symbol to its value. The result is a tensor if one of those is."""
    if formula.is_number:
        return int(formula) if formula.is_Integer else float(formula)
    return sympy_interp(_Steps(), values, formula)


def as_function(formula: Any, parameters: list[Any]) -> Callable[..., Any]:
    def evaluate_formula(*values: Any) -> Any:
        return evaluate(formula, dict(zip(parameters, values, strict=True)))

    return evaluate_formula
