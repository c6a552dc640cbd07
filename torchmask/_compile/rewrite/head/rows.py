"""Follows the rows of a product through the calls that treat each row on its own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs import symbols
from torchmask._compat.graphs.shapes import is_known_one, statically_known_true
from torchmask._compat.runtime import fake, trees
from torchmask._compile.ir import effects
from torchmask._compile.ir.calls import plain_example_of
from torchmask._compile.ir.tags import side_of
from torchmask._compile.rewrite import row_calls
from torchmask._compile.rewrite.row_calls import (
    Call,
    Effect,
    dim_argument,
    loss_of,
    redirect_readers,
    same,
)

_CONSTANTS = (bool, int, float, str, torch.dtype, type(None))
_ARITHMETIC = ("add", "sub", "mul", "truediv", "div")


class Move(NamedTuple):
    """Takes some of the rows, which lie in `shape`: by slices, or by a mask."""

    shape: tuple[Any, ...]  # of formulas
    index: Any


@dataclass(frozen=True)
class Rows:
    """How a value holds rows. They are always in the order of the product's."""

    lead: tuple[
        Any, ...
    ]  # the sizes that number them. Any one further dimension lies within a row.
    moves: tuple[Move, ...] | None  # since the product, or None if its operands differ in that
    is_wide: bool  # a row is as large as the logits'
    has_classes_second: bool = False

    @property
    def selection(self) -> Node | None:
        last = self.moves[-1].index if self.moves else None
        return last if isinstance(last, Node) else None


def formulas(sizes: Any) -> tuple[Any, ...]:
    return tuple(map(symbols.expression, sizes))


def value_of(node: Any) -> Any:
    """A traced tensor, or the first of a tuple."""
    value = example_of(node)
    return value[0] if isinstance(value, tuple) and value else value


def split_index(index: Any, ndim: int, lead: int) -> tuple[tuple[Any, ...], Any] | None:
    """The slices and numbers for the leading dimensions, and the one for any further dimension."""
    parts = list(index) if isinstance(index, tuple) else [index]
    bounds = [y for x in parts if isinstance(x, slice) for y in (x.start, x.stop, x.step)]
    others = [x for x in parts if not isinstance(x, slice) and x is not ...]
    if not all(each is None or type(each) is int for each in (*bounds, *others)):
        return None
    given = sum(each is not None and each is not ... for each in parts)
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (ndim - given)
    if ndim > lead and parts[-1] is None:
        return None
    parts = [each for each in parts if each is not None]
    return tuple(parts[:lead]), parts[lead] if ndim > lead else None


class Cone:
    """A product, any others with the same rows, and the values that are made of them row by row."""

    def __init__(self, product: Node, others: Sequence[Node] = ()) -> None:
        self.product = product
        self.layers: dict[Node, Any] = {x: row_calls.layer_of(x) for x in (product, *others)}
        lead = tuple(example_of(product).shape[:-1])
        self.rows = dict.fromkeys(self.layers, Rows(lead, (), is_wide=True))
        self.calls: dict[Node, Call] = {}
        self.moves: dict[Node, Move] = {}  # that a node makes itself
        pending = {x for each in self.layers for x in each.users}
        while pending:
            pending.remove(node := min(pending))
            call = None if side_of(node) else row_calls.call_of(node)
            if call and (rows := self._follow(node, call)):
                self.rows[node], self.calls[node] = rows, call
                pending |= set(() if self.is_total(node) else node.users)

    @functools.cached_property
    def readers_of_logits(self) -> set[Node]:
        return {user for each, rows in self.rows.items() if rows.is_wide for user in each.users}

    def operands(self, node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes if x in self.rows and not self.is_total(x)]

    def _follow(self, node: Node, call: Call) -> Rows | None:
        result, operands = value_of(node), self.operands(node)
        if not fake.is_plain_example(result) or result.is_complex():
            return None
        if result.device != value_of(self.product).device or effects.hides_its_gradient(node):
            return None
        if any(isinstance(example_of(each), tuple) for each in operands):
            is_item = call.effect is Effect.INDEXES and type(node.args[1]) is int
            return self.rows[operands[0]] if is_item else None
        if call.effect is Effect.ELEMENTS:
            return self._elements(node, call, operands)
        if not node.args or node.args[0] not in operands:
            return None
        source: Any = node.args[0]
        rows, before = self.rows[source], example_of(source)
        if call.effect is Effect.LOSS:
            return self._loss(node, rows) if operands == [source] else None
        if rows.has_classes_second:
            return rows if call.effect is Effect.CONVERTS and operands == [source] else None
        if call.effect in (Effect.KEEPS_DIM, Effect.REDUCES_DIM):
            return self._along(node, call, rows, operands)
        if call.effect is Effect.CONVERTS:
            return rows
        if call.effect is Effect.RESHAPES and result.dtype == before.dtype:
            if before.dim() == len(rows.lead):
                return replace(rows, lead=tuple(result.shape))
            keeps_rows = same(before.shape[-1:], result.shape[-1:])
            return replace(rows, lead=tuple(result.shape[:-1])) if keeps_rows else None
        if call.effect is Effect.SWAPS and rows.is_wide and _puts_classes_second(node, call):
            return replace(rows, has_classes_second=True)
        return self._indexed(node, rows) if call.effect is Effect.INDEXES else None

    def _joined(self, operands: list[Node], lead: Any, is_wide: bool) -> Rows:
        first, *rest = (self.rows[each].moves for each in operands)
        return Rows(tuple(lead), first if all(each == first for each in rest) else None, is_wide)

    def _elements(self, node: Node, call: Call, operands: list[Node]) -> Rows | None:
        shape = example_of(node).shape if isinstance(example_of(node), Tensor) else None
        if shape is None or any(self.rows[each].has_classes_second for each in operands):
            return None
        for each in trees.tree_leaves([node.args, dict(node.kwargs)]):
            is_number = isinstance(example_of(each), (torch.SymInt, torch.SymFloat))
            if is_number:  # it travels as a tensor, which only arithmetic takes in its place
                is_floating = example_of(operands[0]).is_floating_point()
                if call.name not in _ARITHMETIC or each not in node.args[:2] or not is_floating:
                    return None
            elif not (isinstance(each, _CONSTANTS) or plain_example_of(each) is not None):
                return None
        if call.writes and node.args[0] in self.rows:
            redirect_readers(node)
        if call.writes and not self._may_write(node):
            return None
        shapes = [example_of(each).shape for each in operands]
        is_flat = [
            len(x) == len(self.rows[each].lead) for x, each in zip(shapes, operands, strict=True)
        ]
        if all(is_flat):
            is_whole = all(same(each, shape) for each in shapes)
            return self._joined(operands, shape, is_wide=False) if is_whole else None
        for its_shape, flat in zip(shapes, is_flat, strict=True):
            fits = (
                is_known_one(its_shape[-1])
                if flat and its_shape
                else same(its_shape[-1:], shape[-1:])
            )
            if not (fits and same(its_shape[:-1], shape[:-1])):
                return None
        return self._joined(operands, shape[:-1], any(self.rows[x].is_wide for x in operands))

    def _may_write(self, node: Node) -> bool:
        """Whether all that follows sees the write through its result."""
        written: Any = node.args[0]
        if written not in self.rows:
            return False
        aliases = [x for x in self.rows if fake.share_storage(value_of(x), example_of(written))]
        readers = [
            x for each in aliases for x in each.users if not row_calls.reads_only_the_shape(x)
        ]
        earlier = {*aliases, *readers}.intersection(self.calls)
        if example_of(written).requires_grad and any(self._may_save(x, aliases) for x in earlier):
            return False  # eager code's backward would then fail
        return all(each is node or (each < node and each in self.rows) for each in readers)

    def _may_save(self, node: Node, aliases: list[Node]) -> bool:
        """Whether autograd may keep one of `aliases` for the backward of `node`."""
        call = self.calls[node]
        if call.effect in (Effect.CONVERTS, Effect.RESHAPES, Effect.INDEXES, Effect.SWAPS):
            return False
        is_linear = call.name in (*_ARITHMETIC, "masked_fill", "neg")
        is_result = node in aliases and call.name in ("clamp", "clamp_min", "clamp_max")
        has_two_factors = call.name in ("mul", "truediv", "div") and node not in aliases
        trained = [
            x for x in map(example_of, node.all_input_nodes) if getattr(x, "requires_grad", 0)
        ]
        return not (is_linear or is_result) or (has_two_factors and len(trained) > 1)

    def _along(self, node: Node, call: Call, rows: Rows, operands: list[Node]) -> Rows | None:
        before, result = example_of(node.args[0]), value_of(node)
        dim = dim_argument(node, call)[1]
        dim = dim[0] if isinstance(dim, (list, tuple)) and len(dim) == 1 else dim
        if (
            type(dim) is not int
            or before.dim() == len(rows.lead)
            or dim % before.dim() != len(rows.lead)
        ):
            return None
        tensors = node.all_input_nodes[1:]
        if call.name in ("gather", "take_along_dim"):
            index = plain_example_of(tensors[0]) if tensors else None
            if index is None or not same(index.shape[:-1], rows.lead):
                return None
        elif tensors:
            return None
        if call.effect is Effect.KEEPS_DIM:
            return rows
        width = result.shape[-1] if result.dim() == before.dim() else 1
        if not symbols.expression(width).is_Integer:
            return None
        return self._joined(operands, result.shape if width == 1 else rows.lead, is_wide=False)

    def _loss(self, node: Node, rows: Rows) -> Rows | None:
        loss, logits = loss_of(node), example_of(node.args[0])
        if loss is None or not rows.is_wide or not (logits.dim() == 2 or rows.has_classes_second):
            return None
        return Rows(rows.lead, rows.moves, is_wide=False)

    def _indexed(self, node: Node, rows: Rows) -> Rows | None:
        before, result, index = example_of(node.args[0]), example_of(node), node.args[1]
        has_tail, shape = before.dim() > len(rows.lead), formulas(rows.lead)
        mask = plain_example_of(index) if isinstance(index, Node) else None
        if mask is not None:  # of a narrow value, a selection is a reader
            fits = rows.is_wide and mask.dtype == torch.bool and same(mask.shape, rows.lead)
            if not fits or index in self.rows or rows.selection or mask.device != before.device:
                return None
            self.moves[node] = Move(shape, index)
        elif (parts := split_index(index, before.dim(), len(rows.lead))) is None:
            return None
        else:
            is_whole = all(each in (slice(None), slice(0, None)) for each in parts[0])
            if not (is_whole or statically_known_true(result.numel() == before.numel())):
                if rows.selection:
                    return None
                self.moves[node] = Move(shape, parts[0])
            has_tail = isinstance(parts[1], slice)
        made = [self.moves[node]] if node in self.moves else []
        moves = None if rows.moves is None else (*rows.moves, *made)
        lead = result.shape[:-1] if has_tail else result.shape
        return Rows(tuple(lead), moves, rows.is_wide and has_tail)

    def is_total(self, node: Node) -> bool:
        """Whether a node is a loss that has been reduced over its rows."""
        loss = loss_of(node)
        return loss is not None and loss.reduction != "none"


def meets(a: Cone, b: Cone) -> bool:
    """Whether a call takes logits of both, as a divergence between two heads does."""
    calls = map(row_calls.call_of, a.readers_of_logits & b.readers_of_logits)
    have_met = any(each and each.effect is Effect.ELEMENTS for each in calls)
    return have_met and same(a.rows[a.product].lead, b.rows[b.product].lead)


def _puts_classes_second(node: Node, call: Call) -> bool:
    """As `logits.transpose(1, 2)` does for [B, T, classes]."""
    dims: Any = node.args[1:]
    dims = dims[0] if len(dims) == 1 and isinstance(dims[0], (list, tuple)) else dims
    if node.kwargs or example_of(node).dim() != 3 or not all(type(each) is int for each in dims):
        return False
    order = [each % 3 for each in dims]
    return order == [0, 2, 1] if call.name == "permute" else sorted(order) == [1, 2]
