"""The borders of the sides of a branch."""

from typing import Any

from torchmask._compat import symbols
from torchmask._compile.branches.ops import ENTER, LEAVE, RESIZE, TIE
from torchmask._compile.fixed.context import Context, is_dynamic, rule
from torchmask._compile.fixed.layout import Padded


@rule(ENTER, LEAVE)
def _cross(cx: Context, x: Padded, side: int) -> Padded:
    return Padded(cx.op(x.data, side), x.layouts)


@rule(TIE)
def _tie(cx: Context, x: Padded, others: list[Padded]) -> Padded:
    return Padded(cx.on_data(x, others), x.layouts)


@rule(RESIZE)
def _resize(cx: Context, x: Padded, sizes: Any, strides: Any, outward: bool) -> Padded:
    """A layout that the side made may hold only if it is taken, so none gets out."""
    if any(symbols.expression(each) == 0 for each in (*x.data.shape, *cx.result.shape)):
        shape, layouts = cx.new_shape(cx.result.shape, from_outside=outward)
        for own, size in zip(x.lengths, cx.result.shape, strict=True):
            cx.claim_equal(own, cx.counts.translate(size))
        return Padded(x.data.new_zeros(shape), layouts)
    for dim, size in enumerate(cx.result.shape):
        if is_dynamic(size) and (outward or x.lengths[dim] != cx.counts.translate(size)):
            x = cx.moved(x, dim, cx.new_layout(size, from_outside=outward))  # type: ignore[arg-type]
    return x
