"""Reductions and scans.

Each states its identity, the value that changes no result, and padding is filled with that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.graphs import joint, metadata
from torchmask._compat.runtime import trees
from torchmask._compile.operators.bounds import KEEPS_VALUES, Bounding, combined
from torchmask._compile.operators.context import Context, Result
from torchmask._compile.operators.layout import Padded, at_least_float32, extreme_value
from torchmask._compile.operators.on_a_side import ALWAYS, UNLESS_EMPTY
from torchmask._compile.operators.table import declare, facts_of, right_for_any_count, rule
from torchmask._library import ops

aten = torch.ops.aten
LOWEST, HIGHEST = partial(extreme_value, highest=False), partial(extreme_value, highest=True)


def reduced(x: Padded, result: Tensor, dims: list[int]) -> Padded:
    """With the layouts that are left, whether or not the dimensions were kept."""
    if result.dim() == x.ndim:
        return Padded(
            result, [None if dim in dims else layout for dim, layout in enumerate(x.layouts)]
        )
    return Padded(result, [layout for dim, layout in enumerate(x.layouts) if dim not in dims])


def _count(cx: Context, x: Padded, dims: list[int]) -> Tensor:
    return cx.as_tensor(sympy.Mul(*(x.lengths[dim] for dim in dims)))


def _allow_empty(cx: Context, x: Padded, dims: list[int]) -> None:
    for layout in filter(None, (x.layouts[dim] for dim in dims)):
        cx.checks.allow_empty_selection(layout.length)


@dataclass(frozen=True)
class Fold:
    identity: float | Callable[[torch.dtype], Any]

    def identity_for(self, dtype: torch.dtype) -> Any:
        return self.identity(dtype) if callable(self.identity) else self.identity

    def filled(self, x: Padded, dims: list[int]) -> Tensor:
        return x.filled(self.identity_for(x.data.dtype), dims)


class Scan(Fold):
    def __call__(self, cx: Context, x: Padded, dim: int, **options: Any) -> Padded:
        return Padded(cx.op(self.filled(x, x.dims(dim)), dim, **options), x.layouts)


@dataclass(frozen=True)
class Reduction(Fold):
    """One that gives its identity for no elements."""

    reduces_all_for_no_dims: bool = True
    backward_assumes_an_element: bool = False

    def __call__(self, cx: Context, x: Padded, *args: Any, **options: Any) -> Padded:
        dim = args[0] if args else options.get("dim")
        dims = x.dims(dim) if dim != [] or self.reduces_all_for_no_dims else []
        if self.backward_assumes_an_element:
            _allow_empty(cx, x, dims)
        return reduced(x, cx.op(self.filled(x, dims), *args, **options), dims)


def _require_elements(cx: Context, x: Padded, dims: list[int]) -> None:
    """An extreme of nothing is an error, unless it is only a step of softmax or the like."""
    whole = metadata.operator_of(cx.node)
    if not isinstance(facts_of(whole).rule, Extreme) and whole is not aten.aminmax.default:
        _allow_empty(cx, x, dims)
        return
    for layout in filter(None, (x.layouts[dim] for dim in dims)):
        for factor in sympy.Mul.make_args(layout.length):
            cx.require(factor >= 1, f"{cx.name()}(): the mask selects nothing")


class Extreme(Fold):
    def __call__(self, cx: Context, x: Padded, *args: Any) -> Result:
        dims = x.dims(args[0] if args else None)
        _require_elements(cx, x, dims)
        return reduced(x, cx.op(self.filled(x, dims), *args), dims)


class PositionOfExtreme(Extreme):
    def __call__(self, cx: Context, x: Padded, dim: Any = None, keepdim: bool = False) -> Result:
        dims = x.dims(dim)
        _require_elements(cx, x, dims)
        found = cx.op(self.filled(x, dims), dim, keepdim)
        slots = found if isinstance(found, Tensor) else found[1]
        if any(x.layouts[each] for each in dims):
            # Padding wins a tie only if all that is kept ties too, and then it gives position 0.
            layout = cx.flat_layout([x.extents[each] for each in dims])
            slots = layout.positions[slots.flatten()].view(slots.shape)
        positions = reduced(x, slots, dims)
        return positions if isinstance(found, Tensor) else [reduced(x, found[0], dims), positions]


def _of_total(search: Bounding, node: Node) -> Any:
    source, dims = node.args[0], trees.tree_leaves(node.args[1:2])
    shape = node.all_input_nodes[0].meta["val"].shape
    sizes = [shape[dim] for dim in dims if dim is not None and shape] or shape
    return combined(sympy.Mul, (search.of(x, may_be_negative=False) for x in (source, *sizes)))


_reduction = partial(declare, price=0.15, harmless=ALWAYS)
_reduction(aten.sum, rule=Reduction(identity=0), bound=_of_total)
_reduction(aten.any, rule=Reduction(identity=0, reduces_all_for_no_dims=False))
_reduction(aten.prod, rule=Reduction(identity=1, backward_assumes_an_element=True))

_extreme = partial(declare, harmless=UNLESS_EMPTY)
_extreme(aten.amax, rule=Extreme(identity=LOWEST), price=0.15, bound=KEEPS_VALUES)
_extreme(aten.amin, rule=Extreme(identity=HIGHEST), price=0.15, bound=KEEPS_VALUES)
_extreme(aten.max.default, rule=Extreme(identity=LOWEST), price=0.5, bound=KEEPS_VALUES)
_extreme(aten.min.default, rule=Extreme(identity=HIGHEST), price=0.5, bound=KEEPS_VALUES)
_extreme(aten.max.dim, aten.argmax, rule=PositionOfExtreme(identity=LOWEST), price=0.5)
_extreme(aten.min.dim, aten.argmin, rule=PositionOfExtreme(identity=HIGHEST), price=0.5)

declare(aten.cumsum, rule=Scan(identity=0), price=1.2, bound=_of_total, harmless=ALWAYS)
declare(aten.cumprod, rule=Scan(identity=1), price=1.2, harmless=ALWAYS)
declare(aten.logcumsumexp, rule=Scan(identity=-math.inf), price=50.0, harmless=ALWAYS)


@rule(aten.cummax, aten.cummin, price=1.2, harmless=ALWAYS)
def _running_extreme(cx: Context, x: Padded, dim: int) -> list[Padded]:
    """All padding goes last, since it would win a tie with an identity."""
    x = cx.compacted(x, dim)
    return [Padded(each, x.layouts) for each in cx.op(x.data, dim)]


@rule(aten.mean, price=0.15, harmless=ALWAYS)
def _mean(
    cx: Context, x: Padded, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Padded:
    dims = x.dims(dim)
    values = x.filled(0, dims)
    values = values.to(torch.promote_types(values.dtype, dtype or values.dtype))
    return reduced(x, at_least_float32(values).sum(dims, keepdim) / _count(cx, x, dims), dims)


@rule(aten.var_mean.correction, price=0.5, harmless=ALWAYS)
def _variance_and_mean(
    cx: Context, x: Padded, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Padded]:
    if dim is None and (correction or 0) > 1 and joint.tangents_of(cx.node.graph):
        # With no degrees of freedom left, backward then takes another way.
        cx.refuse("has no rule for this correction over all elements", "Name the dimensions.")
    dims, wide = x.dims(dim), Padded(at_least_float32(x.data), x.layouts)
    count = _count(cx, x, dims)
    mean = wide.filled(0, dims).sum(dims, keepdim=True) / count
    squares = Padded((wide.data - mean).abs().square(), x.layouts).filled(0, dims)
    freedom = (count.double() - (1 if correction is None else correction)).clamp(min=0)
    variance = squares.sum(dims, keepdim) / freedom
    return [reduced(x, variance, dims), reduced(x, mean.view(variance.shape), dims)]


@rule(aten.var.correction, price=0.5, harmless=ALWAYS)
def _variance(
    cx: Context, x: Padded, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Padded:
    return _variance_and_mean(cx, x, dim, correction=correction, keepdim=keepdim)[0]


declare(
    *(ops.bool_all, ops.bool_any, ops.bool_max, ops.bool_min, ops.bool_sum),
    *(ops.masked_sum, ops.masked_mean, ops.masked_amax, ops.masked_amin, ops.masked_whiten),
    *(ops.masked_var, ops.masked_std, ops.masked_logsumexp),
    *(ops.masked_softmax, ops.masked_log_softmax),
    harmless=ALWAYS,
)


right_for_any_count("logsumexp", "special_logsumexp", "cummax", "cummin", "trapezoid", "trapz")
right_for_any_count("CumsumBackward", "CumprodBackward", "CummaxBackward", "CumminBackward")
right_for_any_count("LogcumsumexpBackward", "LogsumexpBackward", "ProdBackward")
right_for_any_count("VarBackward", "VarMeanBackward", "StdBackward", "StdMeanBackward")
right_for_any_count("NativeBatchNormLegitBackward")
