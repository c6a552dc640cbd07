"""Sorts. The elements are packed first, so that a stable sort keeps padding after an equal one."""

import math
from typing import Any

import torch

from torchmask._compile.fixed.context import Context, is_dynamic, rule
from torchmask._compile.fixed.layout import Padded, extreme

aten = torch.ops.aten


@rule(aten.sort.default, aten.sort.stable)
def _sort(
    cx: Context, x: Padded, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Padded]:
    x = cx.compacted(x, dim)
    is_real = x.data.is_floating_point()
    last = math.nan if is_real and not descending else extreme(x.data.dtype, not descending)
    ordered = x.filled(last, x.dims(dim)).sort(dim=dim, descending=descending, stable=True)
    return [Padded(each, x.layouts) for each in ordered]


@rule(aten.topk)
def _topk(
    cx: Context, x: Padded, k: Any, dim: int = -1, largest: bool = True, ordered: bool = True
) -> list[Padded]:
    if not (x.layouts[dim] or is_dynamic(k)):
        return [Padded(each, x.layouts) for each in x.data.topk(k, dim, largest, ordered)]
    cx.require(
        cx.layout_at(x, dim).length >= cx.counts.translate(k), "k is out of range for a selection"
    )
    results = _sort(cx, x, dim, largest)
    if not is_dynamic(k):
        return [each.with_layout(dim, None, each.data.narrow(dim, 0, k)) for each in results]
    first = cx.packed(cx.counts.translate(k), x.data.shape[dim])
    return [each.with_layout(dim, first) for each in results]


@rule(aten.median.default)
def _median(cx: Context, x: Padded) -> Padded:
    if not x.data.is_floating_point():
        cx.refuse("has no rule for integers")
    layout = cx.product(x.extents)
    flat = Padded(x.data.reshape(-1), [layout])
    count = cx.tensor(layout.length)
    middle = flat.filled(math.nan).sort().values[((count - 1) // 2).clamp(min=0).view(1)][0]
    return Padded.whole(torch.where(flat.filled(0).isnan().any(), math.nan, middle))
