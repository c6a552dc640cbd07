"""Reductions and scans. Padding is filled with the value that changes nothing."""

import math
from typing import Any

import sympy
import torch
from torch import Tensor

from torchmask._compat import joint
from torchmask._compile.fixed.context import Context, Result, rule
from torchmask._compile.fixed.layout import Padded, extreme, widened

aten, prims = torch.ops.aten, torch.ops.prims
_EXTREMES = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin")


def reduced(x: Padded, result: Tensor, dims: list[int]) -> Padded:
    """With the layouts that are left, whether or not the dimensions were kept."""
    if result.dim() == x.ndim:
        return Padded(result, [None if dim in dims else own for dim, own in enumerate(x.layouts)])
    return Padded(result, [own for dim, own in enumerate(x.layouts) if dim not in dims])


def _count(cx: Context, x: Padded, dims: list[int]) -> Tensor:
    return cx.tensor(sympy.Mul(*(x.lengths[dim] for dim in dims)))


def _allow_empty(cx: Context, x: Padded, dims: list[int]) -> None:
    for layout in filter(None, (x.layouts[dim] for dim in dims)):
        cx.checks.allow_empty_selection(layout.length)


def require_elements(cx: Context, x: Padded, dims: list[int]) -> None:
    """An extreme of nothing is an error, unless it is only a step of softmax or the like."""
    if joint.written_as(cx.node) not in _EXTREMES:
        _allow_empty(cx, x, dims)
        return
    for layout in filter(None, (x.layouts[dim] for dim in dims)):
        for factor in sympy.Mul.make_args(layout.length):
            cx.require(factor >= 1, f"{cx.name()}(): the mask selects nothing")


@rule(aten.sum, prims.sum, aten.nansum, aten.any, aten.count_nonzero, aten.prod, aten.all)
def _accumulate(cx: Context, x: Padded, dim: Any = None, *args: Any, **options: Any) -> Padded:
    is_product = cx.op.overloadpacket in (aten.prod, aten.all)
    given = () if dim is None and not args and len(cx.node.args) == 1 else (dim, *args)
    dims = [] if dim == [] and cx.op.overloadpacket in (aten.any, aten.all) else x.dims(dim)
    if cx.op.overloadpacket is aten.prod:  # its backward slices off the last element
        _allow_empty(cx, x, dims)
    return reduced(x, cx.op(x.filled(int(is_product), dims), *given, **options), dims)


@rule(aten.amax, aten.amin, aten.max.default, aten.min.default)
def _extreme(cx: Context, x: Padded, *args: Any) -> Padded:
    dims = x.dims(args[0] if args else None)
    require_elements(cx, x, dims)
    neutral = extreme(x.data.dtype, highest="min" in cx.op.__name__)
    return reduced(x, cx.op(x.filled(neutral, dims), *args), dims)


@rule(aten.max.dim, aten.min.dim, aten.argmax, aten.argmin)
def _position_of_extreme(
    cx: Context, x: Padded, dim: int | None = None, keepdim: bool = False
) -> Result:
    dims = x.dims(dim)
    require_elements(cx, x, dims)
    neutral = extreme(x.data.dtype, highest="min" in cx.op.__name__)
    found = cx.op(x.filled(neutral, dims), dim, keepdim)
    slots = found if isinstance(found, Tensor) else found[1]
    if any(x.layouts[each] for each in dims):
        # Padding wins a tie only if all that is kept ties too, and then it gives position 0.
        layout = cx.product([x.extents[each] for each in dims])
        slots = layout.positions[slots.flatten()].view(slots.shape)
    positions = reduced(x, slots, dims)
    return positions if isinstance(found, Tensor) else [reduced(x, found[0], dims), positions]


@rule(aten.mean)
def _mean(
    cx: Context, x: Padded, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Padded:
    dims = x.dims(dim)
    values = x.filled(0, dims)
    values = values.to(torch.promote_types(values.dtype, dtype or values.dtype))
    return reduced(x, widened(values).sum(dims, keepdim) / _count(cx, x, dims), dims)


@rule(aten.var_mean.correction)
def _variance_and_mean(
    cx: Context, x: Padded, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Padded]:
    dims, wide = x.dims(dim), Padded(widened(x.data), x.layouts)
    count = _count(cx, x, dims)
    mean = wide.filled(0, dims).sum(dims, keepdim=True) / count
    squares = Padded((wide.data - mean).abs().square(), x.layouts).filled(0, dims)
    freedom = (count.double() - (1 if correction is None else correction)).clamp(min=0)
    variance = squares.sum(dims, keepdim) / freedom
    return [reduced(x, variance, dims), reduced(x, mean.view(variance.shape), dims)]


@rule(aten.var.correction, prims.var)
def _variance(
    cx: Context, x: Padded, dim: Any = None, correction: Any = None, keepdim: bool = False, **_: Any
) -> Padded:
    return _variance_and_mean(cx, x, dim, correction=correction, keepdim=keepdim)[0]


@rule(aten.cumsum, aten.cumprod, aten.logcumsumexp)
def _scan(cx: Context, x: Padded, dim: int, **options: Any) -> Padded:
    neutral = {aten.cumsum: 0, aten.cumprod: 1}.get(cx.op.overloadpacket, -math.inf)
    return Padded(cx.op(x.filled(neutral, x.dims(dim)), dim, **options), x.layouts)


@rule(aten.cummax, aten.cummin)
def _running_extreme(cx: Context, x: Padded, dim: int) -> list[Padded]:
    x = cx.compacted(x, dim)
    return [Padded(each, x.layouts) for each in cx.op(x.data, dim)]
