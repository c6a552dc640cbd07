"""Operators that treat each element on its own."""

import functools
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.graphs import symbols
from torchmask._compat.runtime.dispatch import is_random
from torchmask._compile.operators.bounds import KEEPS_VALUES, Bounding, combined
from torchmask._compile.operators.context import Context, Result, data_of, depends_on_data
from torchmask._compile.operators.layout import Padded, at_least_float32, padded_like, valid_slots
from torchmask._compile.operators.on_a_side import ALWAYS, IF_TORCHS_OWN, Harmless
from torchmask._compile.operators.prices import FUSED, Work, largest_size
from torchmask._compile.operators.table import Devices, declare, right_for_any_count
from torchmask._library import ops

aten, prims = torch.ops.aten, torch.ops.prims


def refuse_to_draw(cx: Context) -> None:
    if is_random(cx.op) and not cx.options.static:
        advice = "Draw them before the selection, or pass static=True."
        cx.refuse("would draw other random numbers for a padded selection", advice)


def _lined_up(cx: Context, args: Any, options: Any) -> tuple[Any, list[Any], list[Any]]:
    """The operator to call, its bare operands, and the layouts of its result."""
    refuse_to_draw(cx)
    if any(depends_on_data(each) or isinstance(each, Padded) for each in options.values()):
        cx.refuse("has no rule for an option that depends on data")
    operands, layouts = cx.aligned(args)
    operands = data_of(operands)
    if not any(map(depends_on_data, operands)):
        return cx.op, operands, layouts
    operands = [at_least_float32(x) if isinstance(x, Tensor) else cx.number(x) for x in operands]
    return cx.op.overloadpacket, operands, layouts  # which finds the overload for a tensor


def pointwise(cx: Context, *args: Any, **options: Any) -> Result:
    op, operands, layouts = _lined_up(cx, args, options)
    return padded_like(layouts, op(*operands, **options))


def _is_whole(result: Tensor) -> bool:
    return not (result.is_floating_point() or result.is_complex())


def _divide(cx: Context, *args: Any, **options: Any) -> Result:
    op, operands, layouts = _lined_up(cx, args, options)
    valid, divisor = valid_slots(layouts), operands[-1]
    if valid is not None and _is_whole(cx.result) and not (type(divisor) is int and divisor > 0):
        # Also a divisor that is not padded: it may be 0 where nothing is selected.
        op, operands[-1] = cx.op.overloadpacket, torch.where(valid, divisor, 1)
    return padded_like(layouts, op(*operands, **options))


def _of_sum(search: Bounding, node: Node) -> Any:
    return None if node.kwargs else combined(sympy.Add, map(search.of, node.args))


def _of_product(search: Bounding, node: Node) -> Any:
    return combined(sympy.Mul, (search.of(x, may_be_negative=False) for x in node.args))


def _of_quotient(search: Bounding, node: Node) -> Any:
    dividend, divisor = node.args
    shrinks = isinstance(divisor, (int, float)) and divisor >= 1
    return search.of(dividend, may_be_negative=False) if shrinks else None


def _of_remainder(search: Bounding, node: Node) -> Any:
    divisor = node.args[1]
    is_usable = type(divisor) is int and divisor >= 1 and _is_whole(node.meta["val"])
    return sympy.Integer(divisor - 1) if is_usable else None  # type: ignore[operator]


def _of_either(search: Bounding, node: Node) -> Any:
    return combined(symbols.Max, map(search.of, node.args[-2:]))


def _of_smaller(search: Bounding, node: Node) -> Any:
    return combined(symbols.Min, map(search.of, node.args))


def _clamps_at_zero(node: Any) -> bool:
    is_clamp = getattr(node, "target", None) is aten.clamp_min.default
    return is_clamp and type(node.args[1]) is int and node.args[1] >= 0


def _of_clamp_min(search: Bounding, node: Node) -> Any:
    may_be_negative = _clamps_at_zero(node) or None
    return combined(symbols.Max, (search.of(x, may_be_negative) for x in node.args))


def _of_clamp_max(search: Bounding, node: Node) -> Any:
    """`x.clamp(0, n)` bounds any `x`."""
    source, limit = node.args
    is_limit = type(limit) is int and limit >= 1 and _is_whole(node.meta["val"])
    return (
        sympy.Integer(limit) if is_limit and _clamps_at_zero(source) else _of_smaller(search, node)
    )


def _price_of_division(node: Node) -> Work:
    return Work(largest_size(node), 2.0 if "rounding_mode" in node.kwargs else 0.15)


def _price_of_power(node: Node) -> Work:
    return Work(largest_size(node), FUSED if node.args[1] in (2, 3, 0.5, 1) else 3.0)


declare(torch.Tag.pointwise, rule=pointwise, harmless=IF_TORCHS_OWN)

declare(aten.add, price=FUSED, bound=_of_sum, devices=Devices.ARITHMETIC)
declare(aten.sub, price=FUSED, devices=Devices.ARITHMETIC)
declare(aten.mul, price=FUSED, bound=_of_product, devices=Devices.ARITHMETIC)
declare(aten.where, aten.maximum, price=FUSED, bound=_of_either)
declare(aten.minimum, price=FUSED, bound=_of_smaller)
declare(aten.clamp_min, price=FUSED, bound=_of_clamp_min)
declare(aten.clamp_max, price=FUSED, bound=_of_clamp_max)
declare(aten.clone, prims.convert_element_type, price=FUSED, bound=KEEPS_VALUES)
declare(
    *(aten.neg, aten.abs, aten.sign, aten.signbit, aten.copysign, aten.relu, aten.addcmul),
    *(aten.ceil, aten.floor, aten.round, aten.trunc, aten.isinf, aten.isnan, prims.fma),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
    *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not),
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.bitwise_not),
    *(aten.bitwise_left_shift, aten.bitwise_right_shift, aten.__lshift__, aten.__rshift__),
    price=FUSED,
)
declare(aten.sqrt, aten.rsqrt, aten.reciprocal, aten.addcdiv, price=0.15)
declare(aten.exp, aten.exp2, aten.log, aten.log2, aten.log10, aten.sigmoid, price=0.5)
declare(aten.sin, aten.cos, aten.erf, aten.nextafter, price=0.5)
declare(aten.log1p, aten.expm1, aten.acos, aten.asin, aten.atan, aten.atanh, aten.hypot, price=1.0)
declare(aten.atan2, aten.tan, aten.tanh, price=2.0)
declare(aten.asinh, aten.erfc, aten.frexp, aten.ldexp, price=3.0)
declare(aten.pow, price=_price_of_power)
declare(aten.acosh, price=5.0)
declare(aten.lgamma, aten.cosh, price=10.0)
declare(aten.sinh, price=15.0)
declare(aten.digamma, aten.polygamma, price=25.0)
declare(aten.erfinv, price=50.0)
declare(aten.igamma, aten.igammac, price=100.0)

_BY_ONE = Harmless(safe_operands=lambda node: {1: 1} if _is_whole(node.meta["val"]) else {})
_division = functools.partial(declare, rule=_divide, harmless=_BY_ONE)
_division(aten.div, price=_price_of_division, bound=_of_quotient, devices=Devices.ARITHMETIC)
_division(prims.div, price=0.15, bound=_of_quotient)
_division(aten.remainder, price=2.0, bound=_of_remainder)
_division(aten.fmod, price=1.0)

# torch does not tag these.
_untagged = functools.partial(declare, rule=pointwise, harmless=ALWAYS)
_untagged(aten.copy.default, price=FUSED, devices=Devices.EITHER)
_untagged(ops.where, ops.masked_fill, ops.bool_add, ops.bool_mul, ops.bool_not, price=FUSED)
_untagged(aten.complex, aten.polar)


right_for_any_count("log_sigmoid", "LogSigmoidBackward")
