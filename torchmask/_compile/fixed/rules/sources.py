"""Where a size or a number that depends on data comes from."""

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat import joint, symbols
from torchmask._compile.fixed import bools, bounds
from torchmask._compile.fixed.context import Context, Result, is_dynamic, rule
from torchmask._compile.fixed.layout import Layout, Padded
from torchmask._compile.graph import rows_within
from torchmask._compile.notes import OVER_CAPACITY
from torchmask._library import ops

aten = torch.ops.aten


def in_place_layout(cx: Context, mask: Padded, origin: Node, shape: Any = None) -> Layout:
    """The layout whose slots are the positions of `mask`, broadcast to `shape`."""
    shape = mask.data.shape if shape is None else shape
    sizes = tuple(map(symbols.expression, shape))
    value = cx.first_equal_node[origin]

    def make() -> Layout:
        is_set = (
            bools.cheap_to_use(cx, mask.data) if mask.data.dtype == torch.bool else mask.data != 0
        )
        valid = Padded(is_set, mask.layouts).filled(False).expand(shape).reshape(-1)
        traced = () if any(mask.layouts) else sizes
        count = cx.once(("count", value, traced), lambda: cx.new_count(valid.sum(), valid.shape[0]))
        return Layout("mask", valid, count)

    return cx.once(("mask", value, sizes, tuple(mask.layouts)), make)


def within_capacity(cx: Context, layout: Layout) -> Layout:
    capacity = cx.options.capacity
    # Backward of an assignment selects too, which the user's capacity was not meant for.
    is_new_in_backward = joint.is_backward(cx.node) and not cx.has_made(("capacity", layout))
    if capacity is None or is_new_in_backward:
        return layout

    def make() -> Layout:
        rows = rows_within(capacity, layout.slots)
        cx.checks.require(layout.length <= symbols.expression(rows), OVER_CAPACITY)
        if cx.options.exports and isinstance(rows, torch.SymInt):
            rows = torch.sym_max(rows, 2)  # tracing would rule out the sizes that give 1
        return cx.packed(layout.length, rows)

    return cx.once(("capacity", layout), make)


def selected(cx: Context, x: Padded, dim: int, layout: Layout) -> Padded:
    """The selection from `x`, whose dimension `dim` has the slots of `layout`."""
    kept = cx.moved(x.with_layout(dim, layout), dim, within_capacity(cx, layout))
    copy = kept.filled(0, [dim])
    cx.keep_for_backward(copy)
    return Padded(copy, kept.layouts)


def coordinates(cx: Context, mask: Padded, origin: Node) -> list[Padded]:
    """What `mask.nonzero(as_tuple=True)` gives."""
    layout = in_place_layout(cx, mask, origin)
    flat = cx.moved(Padded(layout.iota(), [layout]), 0, within_capacity(cx, layout))
    rest, found = flat.data, []
    for dim in reversed(range(mask.ndim)):
        size = mask.data.shape[dim]
        slots, rest = (rest % size, rest // size) if dim else (rest, rest)
        own = mask.layouts[dim]
        found.append(Padded(own.positions[slots] if own else slots, flat.layouts))
    return found[::-1]


@rule(aten.nonzero.default)
def _nonzero(cx: Context, mask: Padded) -> Padded:
    columns = coordinates(cx, mask, cx.argument(0))
    cx.bind(cx.result.shape[0], columns[0].layouts[0].length)
    return Padded(torch.stack([each.data for each in columns], 1), [*columns[0].layouts, None])


@rule(aten.masked_select.default, ops.masked_select)
def _masked_select(cx: Context, x: Padded, mask: Padded) -> Padded:
    (x, mask), layouts = cx.aligned([x, mask])
    data, spread = torch.broadcast_tensors(x.data, mask.data)
    if any(layouts) and list(map(symbols.expression, mask.data.shape)) != list(
        map(symbols.expression, spread.shape)
    ):
        cx.refuse("has no rule for a mask that broadcasts over a selection")
    layout = in_place_layout(cx, mask, cx.argument(1), data.shape)
    return selected(cx, Padded.whole(data.reshape(-1)), 0, layout)


def _spread(cx: Context, mask: Padded, x: Padded, rows: Padded) -> Tensor:
    """`rows`, at the set positions of `mask`. There may be more of them than it needs."""
    if any(x.layouts) or any(mask.layouts):
        cx.refuse("has no rule for writing into a selection")
    shape = torch.broadcast_shapes(x.data.shape, mask.data.shape)
    layout = in_place_layout(cx, mask, cx.argument(1), shape)
    own = cx.product(rows.extents)
    cx.require(layout.length <= own.length, "a mask selects more elements than source has")
    flat = rows.data.reshape(-1)
    return (flat if own is layout else flat[own.slots_of(layout.positions)]).view(shape)


@rule(aten.masked_scatter, ops.masked_scatter)
def _masked_scatter(cx: Context, x: Padded, mask: Padded, source: Padded) -> Padded:
    return Padded.whole(torch.where(mask.data, _spread(cx, mask, x, source), x.data))


@rule(aten.masked_scatter_backward)
def _masked_scatter_backward(cx: Context, grad: Padded, mask: Padded, sizes: Any) -> Padded:
    if any(grad.layouts) or any(mask.layouts):
        cx.refuse("has no rule for writing into a selection")
    layout = in_place_layout(cx, mask, cx.argument(1), grad.data.shape)
    shape, layouts = cx.new_shape(cx.result.shape)
    positions = cx.product(
        [own or size for own, size in zip(layouts, shape, strict=True)]
    ).positions
    used = grad.data.reshape(-1)[layout.slots_of(positions)]
    return Padded(torch.where(positions < cx.tensor(layout.length), used, 0).view(shape), layouts)


def _rows_of(cx: Context, x: Padded, mask: Padded) -> tuple[Padded, Layout]:
    if any(x.layouts) or any(mask.layouts) or mask.ndim == 0:
        cx.refuse("has no rule for a selection of a selection")
    return Padded.whole(x.data.flatten(0, mask.ndim - 1)), in_place_layout(cx, mask, cx.argument(1))


@rule(ops._pack_dynamic.default)
def _pack_dynamic(cx: Context, x: Padded, mask: Padded, *args: Any, **options: Any) -> Result:
    rows, layout = _rows_of(cx, x, mask)
    return [selected(cx, rows, 0, layout), Padded.whole(cx.tensor(layout.length))]


@rule("torchmask._mask_indices_dynamic")
def _mask_indices_dynamic(cx: Context, mask: Padded, *args: Any, **options: Any) -> Result:
    layout = in_place_layout(cx, mask, cx.argument(0))
    return [
        selected(cx, Padded.whole(layout.iota()), 0, layout),
        Padded.whole(cx.tensor(layout.length)),
    ]


@rule(ops._pack.default)
def _pack(
    cx: Context, x: Padded, mask: Padded, size: Any, *, fill: Any = 0, check: str = "at_most"
) -> Result:
    rows, layout = _rows_of(cx, x, mask)
    length = cx.counts.translate(size)
    require_rows(cx, layout.length, length, check)
    target = cx.new_layout(size) or cx.packed(length, size)
    data = rows.data.index_select(0, layout.slots_of(target.positions))
    kept = Layout("window", target.positions < cx.tensor(layout.length), length)
    filled = rows.with_layout(0, kept, data).filled(fill)
    return [rows.with_layout(0, target, filled), Padded.whole(cx.tensor(layout.length))]


@rule(ops.unpack.default)
def _unpack(
    cx: Context,
    x: Padded,
    mask: Padded,
    rows: Padded,
    *,
    accumulate: bool = False,
    check: str = "at_most",
) -> Padded:
    flat, layout = _rows_of(cx, x, mask)
    own = cx.layout_at(rows, 0)
    require_rows(cx, layout.length, own.length, check)
    values = (
        rows.data if own is layout else rows.data.index_select(0, own.slots_of(layout.positions))
    )
    written = (
        layout.valid if own is layout else layout.valid & (layout.positions < cx.tensor(own.length))
    )
    written = written.view(-1, *[1] * (flat.ndim - 1))
    result = torch.where(written, flat.data + values if accumulate else values, flat.data)
    return Padded.whole(result.view(x.data.shape))


def require_rows(cx: Context, count: Any, given: Any, mode: str) -> None:
    rows = f"the {given} that were given" if given.is_Integer else "were given"
    if mode == "exact":
        message = f"the mask selects more or fewer rows than {rows}"
        cx.require(sympy.Eq(count, given), message, cx.argument(2))
    elif mode != "none":
        cx.require(count <= given, f"the mask selects more rows than {rows}", cx.argument(2))


@rule(joint.ITEM)
def _item(cx: Context, x: Padded) -> None:
    """It only says what the traced number means."""
    traced = cx.result
    if any(x.layouts):
        cx.refuse("has no rule for a selection")
    value = x.data.reshape(())
    value = value.double() if value.is_floating_point() else value.long()
    source = cx.argument(0)
    number = source.args[0] if source.target is aten.scalar_tensor.default else None
    number = number.meta.get("val") if isinstance(number, Node) else None
    if type(number) is type(traced) and x.data.dtype == value.dtype and is_dynamic(number):
        cx.bind(traced, cx.counts.translate(number))  # one side's own name for a count
        return
    if not is_dynamic(traced):
        return  # implicit_checks.py has added the assert

    def make() -> Any:
        most = None if value.is_floating_point() else bounds.most_of(cx, source)
        return cx.new_count(value, None if most is None else cx.counts.evaluate(most))

    own = cx.once(("item", cx.first_equal_node[source]), make)
    if isinstance(traced, torch.SymBool):
        symbol = symbols.counts_in(traced).pop()
        cx.counts.meanings.setdefault(symbol, own)
        cx.sides_of_counts.setdefault(symbol, cx.side)
    else:
        cx.bind(traced, own)
