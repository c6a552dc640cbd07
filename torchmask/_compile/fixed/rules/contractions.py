"""Matrix products, and operators that treat each row on its own.

Where a padded dimension is summed over, both operands are zeroed, since 0 times NaN is NaN.
"""

from typing import Any

import torch
from torch import Tensor

from torchmask._compile.fixed.context import Context, Result, rule
from torchmask._compile.fixed.layout import Padded

aten = torch.ops.aten


def _shared(cx: Context, a: Padded, dim_a: int, b: Padded, dim_b: int) -> tuple[Padded, Padded]:
    if layout := a.layouts[dim_a] or b.layouts[dim_b]:
        return cx.moved(a, dim_a, layout), cx.moved(b, dim_b, layout)
    return a, b


@rule(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
def _product(cx: Context, *operands: Padded, **options: Any) -> Padded:
    a, b = _shared(cx, operands[-2], -1, operands[-1], -2)
    if a.ndim == 3:
        a, b = _shared(cx, a, 0, b, 0)
    layouts, shape = [*a.layouts[:-1], b.layouts[-1]], [*a.data.shape[:-1], b.data.shape[-1]]
    bias = [cx.broadcast_to(each, layouts, shape) for each in operands[:-2]]
    return Padded(cx.on_data(*bias, a.filled(0, [-1]), b.filled(0, [-2]), **options), layouts)


@rule("aten._cdist_forward")
def _cdist(cx: Context, a: Padded, b: Padded, *args: Any) -> Padded:
    if a.ndim != b.ndim:
        cx.refuse("has no rule for operands that broadcast")
    for dim in (*range(a.ndim - 2), -1):
        a, b = _shared(cx, a, dim, b, dim)
    return Padded(cx.on_data(a.filled(0), b.filled(0), *args), [*a.layouts[:-1], b.layouts[-2]])


@rule("aten._cdist_backward")
def _cdist_backward(cx: Context, grad: Padded, a: Padded, b: Padded, p: Any, of: Padded) -> Padded:
    for dim in (*range(a.ndim - 2), -1):
        a, b = _shared(cx, a, dim, b, dim)
    layouts, shape = [*a.layouts[:-1], b.layouts[-2]], [*a.data.shape[:-1], b.data.shape[-2]]
    grad, of = (cx.broadcast_to(each, layouts, shape) for each in (grad, of))
    operands = grad.filled(0).contiguous(), a.filled(0), b.filled(0), p, of.filled(1).contiguous()
    return Padded(cx.on_data(*operands), a.layouts)


def _require_rows(cx: Context, *operands: Any) -> None:
    if any(isinstance(x, Padded) and any(x.layouts[1:]) for x in operands):
        cx.refuse("has a rule only for a selection of whole samples")


def _rows_like(result: Tensor, x: Padded) -> Padded:
    return Padded(result, [x.layouts[0]] + [None] * (result.dim() - 1))


@rule(aten.convolution)
def _convolution(cx: Context, x: Padded, weight: Padded, *args: Any) -> Padded:
    _require_rows(cx, x)
    if any(weight.layouts) or (args[0] is not None and any(args[0].layouts)):
        cx.refuse("has no rule for selected weights")
    return _rows_like(cx.on_data(x, weight, *args), x)


@rule(aten.convolution_backward)
def _convolution_backward(cx: Context, grad: Padded, x: Padded, *args: Any) -> Result:
    _require_rows(cx, grad, x)
    grad, x = _shared(cx, grad, 0, x, 0)
    of_x, *rest = cx.on_data(grad.filled(0), x.filled(0), *args)
    of_parameters = [None if each is None else Padded.whole(each) for each in rest]
    return [None if of_x is None else _rows_like(of_x, x), *of_parameters]


@rule(aten.avg_pool2d, aten.avg_pool3d, aten.avg_pool2d_backward, aten.avg_pool3d_backward)
@rule("aten._adaptive_avg_pool2d", "aten._adaptive_avg_pool2d_backward", aten.grid_sampler_2d)
@rule("prims._low_memory_max_pool_with_offsets", "prims._low_memory_max_pool_offsets_to_indices")
@rule(aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward)
def _by_sample(cx: Context, x: Padded, *args: Any, **options: Any) -> Result:
    _require_rows(cx, x, *args)
    others = [
        _shared(cx, x, 0, each, 0)[1].filled(0) if isinstance(each, Padded) else each
        for each in args
    ]
    if x.layouts[0] is None:
        cx.refuse("has a rule only for a selection of whole samples")
    result = cx.on_data(x.filled(0), *others, **options)
    if isinstance(result, Tensor):
        return _rows_like(result, x)
    return [_rows_like(each, x) for each in result]


@rule("torchvision.roi_align")
def _roi_align(cx: Context, features: Padded, boxes: Padded, *args: Any) -> Padded:
    _require_rows(cx, boxes)
    if any(features.layouts):
        cx.refuse("has a rule only for selected boxes")
    return _rows_like(cx.on_data(features, boxes.filled(0), *args), boxes)


@rule("torchvision._roi_align_backward")
def _roi_align_backward(cx: Context, grad: Padded, boxes: Padded, *args: Any) -> Padded:
    grad, boxes = _shared(cx, grad, 0, boxes, 0)
    return Padded.whole(cx.on_data(grad.filled(0), boxes.filled(0), *args))
