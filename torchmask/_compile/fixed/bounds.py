"""Bounds of an integer that is read from a tensor, from the operators that made it."""

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat import joint, symbols
from torchmask._compile.fixed.context import Context
from torchmask._compile.fixed.proofs import Knowledge

_MOST_STEPS = 24
_KEEP_VALUES = {
    *("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "permute", "expand", "clone"),
    *("select", "slice", "index", "gather", "alias", "detach", "enter", "leave", "resize"),
    *("amax", "amin", "max", "min", "convert_element_type", "_to_copy", "unbind"),
}
_EXACT = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)


def most_of(
    cx: Context, value: Any, may_be_negative: bool = False, steps: int = _MOST_STEPS
) -> Any:
    """An upper bound in the sizes of inputs, or None, as when a value could be negative."""
    traced = value.meta.get("val") if isinstance(value, Node) else value
    if isinstance(traced, (int, float, *symbols.SYMBOLIC)):
        return _most_of_number(cx, traced, may_be_negative)
    first = next(iter(joint.leaves(traced)), None)
    if not isinstance(first, Tensor) or first.dtype not in _EXACT:
        return None
    if first.dtype == torch.bool:
        return sympy.Integer(1)
    if value.op != "call_function" or steps == 0:
        return None
    name, args = value.target.__name__.split(".")[0], value.args

    def most(operand: Any) -> Any:
        keeps_order = name not in ("sum", "cumsum", "mul", "div", "floor_divide")
        is_clamped = name == "clamp_min" and isinstance(args[1], int) and args[1] >= 0
        return most_of(cx, operand, is_clamped or (may_be_negative and keeps_order), steps - 1)

    if (limit := _limit_of(value)) is not None and not first.is_floating_point():
        return sympy.Integer(limit)
    if name in _KEEP_VALUES and isinstance(traced, Tensor):
        return most(args[0])
    if name == "getitem" and args[0].target.__name__.startswith(("unbind", "split")):
        return most(args[0].args[0])
    if name in ("scalar_tensor", "full"):
        return most(args[0 if name == "scalar_tensor" else 1])
    if name in ("sum", "cumsum"):
        source = args[0].meta["val"]
        dims = joint.leaves(args[1:2] and args[1]) if source.dim() else []
        sizes = [source.shape[dim] for dim in dims if dim is not None] or source.shape
        return _combined(sympy.Mul, [most(args[0]), *(_most_of_number(cx, x) for x in sizes)])
    if name in ("add", "mul") and not value.kwargs:
        return _combined(sympy.Add if name == "add" else sympy.Mul, list(map(most, args)))
    if name in ("where", "maximum", "clamp_min"):
        return _combined(symbols.Max, list(map(most, args[-2:])))
    if name in ("minimum", "clamp_max"):
        return _combined(symbols.Min, list(map(most, args)))
    if name in ("div", "floor_divide") and isinstance(args[1], (int, float)) and args[1] >= 1:
        return most(args[0])
    return None


def _limit_of(node: Any) -> int | None:
    """For `x % n` and `x.clamp(low, n)`, which bound any `x`."""
    source, limit = node.args[:2] if len(node.args) > 1 else (node, None)
    if type(limit) is not int or limit < 1:
        return None
    if node.target is torch.ops.aten.remainder.Scalar:
        return limit - 1
    has_floor = getattr(source, "target", None) is torch.ops.aten.clamp_min.default
    is_clamp = has_floor and node.target is torch.ops.aten.clamp_max.default
    return limit if is_clamp and type(source.args[1]) is int and source.args[1] >= 0 else None


def _most_of_number(cx: Context, number: Any, may_be_negative: bool = False) -> Any:
    formula, knowledge = cx.counts.translate(number), Knowledge(cx.counts, set())
    if formula.is_number:
        is_usable = formula.is_finite and (may_be_negative or formula >= 0)
        return sympy.ceiling(formula) if is_usable else None
    is_usable = formula.is_integer and (may_be_negative or knowledge.implies(formula >= 0))
    return knowledge.most(formula) if is_usable else None


def _combined(operation: Any, bounds: list[Any]) -> Any:
    return None if None in bounds else operation(*bounds)
