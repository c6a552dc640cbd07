"""Operators that treat each element on its own, and ones that make a tensor from sizes alone."""

from typing import Any

import torch
from torch import Tensor

from torchmask._compat import joint
from torchmask._compile.fixed.context import Context, Result, data_of, is_dynamic, rule
from torchmask._compile.fixed.layout import Padded, valid_slots, widened
from torchmask._compile.notes import Refusal
from torchmask._library import ops

aten, prims = torch.ops.aten, torch.ops.prims
_DIVISIONS = (aten.div, aten.remainder, aten.fmod, aten.floor_divide, prims.div)


@rule(aten.floor_divide, aten.copy.default, joint.CONVERT, prims.convert_element_type, prims.fma)
@rule(prims.div, aten.fill, aten.complex, aten.polar, aten.masked_fill)
@rule(ops.where, ops.masked_fill, ops.bool_add, ops.bool_mul, ops.bool_not)
def pointwise(cx: Context, *args: Any, **options: Any) -> Result:
    _check_randomness(cx)
    if any(is_dynamic(each) or isinstance(each, Padded) for each in options.values()):
        cx.refuse("has no rule for an option that depends on data")
    op, (operands, layouts) = cx.op, cx.aligned(args)
    operands = data_of(operands)
    if any(map(is_dynamic, operands)):
        op = op.overloadpacket  # to find the overload for a tensor
        operands = [widened(x) if isinstance(x, Tensor) else cx.number(x) for x in operands]
    valid, divisor = valid_slots(layouts), operands[-1]
    if valid is not None and _divides_integers(cx) and not (type(divisor) is int and divisor > 0):
        # Also a divisor that is not padded: it may be 0 where nothing is selected.
        op, operands[-1] = cx.op.overloadpacket, torch.where(valid, divisor, 1)
    return _each_with(layouts, op(*operands, **options))


def _each_with(layouts: list[Any], result: Any) -> Result:
    if isinstance(result, Tensor):
        return Padded(result, layouts)
    return [Padded(each, layouts) for each in result]


def _divides_integers(cx: Context) -> bool:
    is_division = cx.op.overloadpacket in _DIVISIONS
    return is_division and not (cx.result.is_floating_point() or cx.result.is_complex())


def _check_randomness(cx: Context) -> None:
    if torch.Tag.nondeterministic_seeded in cx.op.tags and not cx.options.static:
        raise Refusal(
            f"{cx.name()} would draw other random numbers for a padded selection",
            "Draw them before the selection, or pass static=True.",
        )


@rule(aten.rand_like, aten.randn_like, aten.randint_like, aten.bernoulli, aten.native_dropout)
@rule(aten.uniform, aten.normal_functional, aten.exponential)
def _random_like(cx: Context, *args: Any, **options: Any) -> Result:
    _check_randomness(cx)
    operands, layouts = cx.aligned(args)
    # A probability is checked, in padding too.
    safe = [each.filled(0) if isinstance(each, Padded) else each for each in operands]
    return _each_with(layouts, cx.on_data(*safe, **options))


@rule(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.alias, aten.detach)
@rule(aten.view.dtype)
@rule(aten.lift_fresh_copy, aten.view_as_real, aten.view_as_complex, aten.conj_physical)
def _in_the_same_slots(cx: Context, x: Padded, *args: Any, **options: Any) -> Padded:
    """A complex view adds or removes a last dimension, which is never padded."""
    if cx.op is aten.view.dtype and cx.result.itemsize != x.data.itemsize:
        cx.refuse("has a rule only for a dtype of the same size")
    result = cx.on_data(x, *args, **options)
    return Padded(result, [*x.layouts, None][: result.dim()])


@rule(joint.CHECK_METADATA)
def _check_metadata(cx: Context, *args: Any, **options: Any) -> None:
    """Tracing has already made this check."""


@rule(aten.empty, aten.empty_strided, aten.empty_permuted, aten.new_empty_strided)
def _empty(cx: Context, sizes: Any, *args: Any, **options: Any) -> Padded:
    return _full(cx, sizes, 0)


@rule(aten.rand.default, aten.randn.default)
def _random(cx: Context, sizes: Any, **options: Any) -> Padded:
    _check_randomness(cx)
    shape, layouts = cx.new_shape(cx.result.shape)
    return Padded(cx.op(shape, **options), layouts)


@rule(aten.full.default)
def _full(cx: Context, sizes: Any, value: Any, **options: Any) -> Padded:
    shape, layouts = cx.new_shape(cx.result.shape)
    if is_dynamic(value):
        return Padded(cx.number(value).expand(shape).clone(), layouts)
    return Padded(torch.full(shape, value, dtype=cx.result.dtype, device=cx.result.device), layouts)


@rule(aten.scalar_tensor)
def _scalar_tensor(cx: Context, value: Any, **options: Any) -> Padded:
    return _full(cx, [], value)


@rule(prims.iota)
def _iota(cx: Context, length: Any, *, start: Any, step: Any, **options: Any) -> Padded:
    layout = cx.new_layout(length)
    positions = layout.positions if layout else torch.arange(length, device=cx.device)
    return Padded(positions * cx.number(step) + cx.number(start), [layout])
