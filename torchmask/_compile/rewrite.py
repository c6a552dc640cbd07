"""Finds masked indexing in a graph that dynamo captured, and gives it fixed shapes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from torchmask._compat import aot, dynamo, fake, symbols
from torchmask._compat.dynamo import example_of
from torchmask._compile.graph import (
    arguments_of,
    broadcasts_to,
    is_writable,
    name_of,
    same_value,
    tensor_of,
    unchanged_between,
)
from torchmask._compile.hazards import first_counts
from torchmask._library import ops
from torchmask._ops import blend, select
from torchmask._types import COMMON_DTYPES

_ARITHMETIC = [
    getattr(operator, name) for name in ("eq", "ne", "ge", "gt", "le", "lt", "mul", "add")
]

# What the patterns become. The next stage of the compiler traces through these.


def _over_rows(mask: Tensor, self: Tensor) -> Tensor:
    return mask[(..., *[None] * (self.dim() - mask.dim()))]


def assign_where(self: Tensor, mask: Tensor, values: Tensor) -> None:
    self.copy_(blend.where(_over_rows(mask, self), values, self))


def add_where(self: Tensor, mask: Tensor, values: Any) -> None:
    assign_where(self, mask, self.clone().add_(values))


def assign_rows(self: Tensor, mask: Tensor, rows: Tensor, accumulate: bool) -> None:
    rows = rows.expand(rows.shape[0], *self.shape[mask.dim() :])
    select.unpack_(self, mask, rows, accumulate=accumulate, check="exact")


def reduce_kept(self: Tensor, mask: Tensor, name: str, dims: list[int], dtype: Any) -> Tensor:
    if name not in ("sum", "mean"):
        message = f"{name}(): the mask selects nothing, so there is no result"
        dynamo.assert_on_device(ops.bool_any.default(mask), message)
    # Autocast and dtype= convert before they reduce. An integer sum widens by itself.
    values = self.to(dtype) if dtype.is_floating_point else self
    if name not in ("sum", "mean") and values.requires_grad:
        # Backward reads the values, and eager code keeps a copy that later writes cannot change.
        values = blend.where(_over_rows(mask, self), values, 0)
    return getattr(ops, f"masked_{name}").default(values, _over_rows(mask, self), dims)


# Recognising them


def _is_indexed_by_mask(source: Any, mask: Any) -> bool:
    source, mask = tensor_of(source), tensor_of(mask)
    return (
        source is not None
        and mask is not None
        and mask.dtype == torch.bool
        and mask.device == source.device
        and 0 < mask.dim() <= source.dim()
        and all(
            statically_known_true(a == b) for a, b in zip(mask.shape, source.shape, strict=False)
        )
        and source.dtype in COMMON_DTYPES
        and not statically_known_true(source.numel() == 0)
    )


def _only_feeds_asserts(node: Node) -> bool:
    return all(
        user.target is dynamo.SIZE_ASSERT
        or (user.target in _ARITHMETIC and _only_feeds_asserts(user))
        for user in node.users
    )


def _is_size_check(node: Node) -> bool:
    """Whether `node` takes the length of a selection only to assert something of it."""
    is_length = node.target is torch.ops.aten.sym_size.int and node.args[1] == 0
    return bool(is_length) and _only_feeds_asserts(node)


def _assert_on_device(node: Node) -> None:
    """Follows a size that has become a tensor to the asserts on it."""
    dynamo.forget_example(node)
    for user in list(node.users):
        if user.target is dynamo.SIZE_ASSERT:
            message = f"a mask selects a number of positions that is not allowed: {user.args[1]}"
            _replace(user, dynamo.assert_on_device, node, message)
        elif user.target in _ARITHMETIC:
            _assert_on_device(user)


@dataclass
class _Selection:
    """`source[mask]`, where the one thing that uses it could read `source` and `mask` instead."""

    node: Node
    source: Node
    mask: Node

    @staticmethod
    def of(node: Any, user: Node, read_at: Node) -> "_Selection | None":
        if not (isinstance(node, Node) and node.target is operator.getitem):
            return None
        operands: Any = node.args
        found = (
            _is_indexed_by_mask(*operands)
            and [each for each in node.users if not _is_size_check(each)] == [user]
            and unchanged_between(node, read_at, operands)
        )
        return _Selection(node, *operands) if found else None

    def erase(self, least: int = 0) -> None:
        """Removes the selection, whose length is known to be `least` or more.

        Anything else that was asserted of its length is checked on the device instead.
        """
        graph, most = self.node.graph, example_of(self.mask).numel()
        for size in list(self.node.users):
            for test in list(size.users):
                compare: Any = test.target
                worst = {operator.ge: least, operator.gt: least, operator.le: most}.get(compare)
                bound = example_of(test.args[1])
                always = worst is not None and statically_known_true(compare(worst, bound))
                if always and test.args[0] is size and not any(each.users for each in test.users):
                    for each in [*test.users, test]:
                        graph.erase_node(each)
            if size.users:
                self.node.prepend(size)
                _replace(size, ops.bool_sum.default, self.mask)
                _assert_on_device(size)
            else:
                graph.erase_node(size)
        graph.erase_node(self.node)


def _replace(node: Node, target: Callable[..., Any], *args: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}


def _selection_by(mask: Node, value: Any, user: Node, assignment: Node) -> _Selection | None:
    """`value`, if it selects with the mask of the assignment."""
    found = _Selection.of(value, user, assignment)
    return found if found and same_value(found.mask, mask, assignment) else None


def _addend(assignment: Node) -> tuple[_Selection, Any] | None:
    """The `y[m]` and the `v` of `y[m] += v` or `y[m] = y[m] + v`."""
    operands: Any = assignment.args
    self, mask, total = operands
    if not (isinstance(total, Node) and total.target in (operator.iadd, operator.add)):
        return None
    old, addend = _selection_by(mask, total.args[0], total, assignment), total.args[1]
    found = (
        old is not None
        and old.source is self
        and list(total.users) == [assignment]
        and example_of(total).dtype == example_of(self).dtype
        and example_of(total).dim() == example_of(old.node).dim()
        and unchanged_between(total, assignment, total.all_input_nodes)
    )
    return (old, addend) if old and found else None


def _rewrite_assignment(node: Node, leaves_rows: bool) -> None:
    operands: Any = node.args
    self, mask, value = operands
    if not (_is_indexed_by_mask(self, mask) and is_writable(example_of(self), example_of(mask))):
        return
    written, total = example_of(self), value
    row = written.shape[example_of(mask).dim() :]
    old, value = _addend(node) or (None, value)
    given, pointwise = tensor_of(value), add_where if old else assign_where
    other = _selection_by(mask, value, total if old else node, node)

    if given is None:  # inductor already fuses the assignment of a number
        if not (old and isinstance(example_of(value), (int, float, torch.SymInt))):
            return
        _replace(node, pointwise, self, mask, value)
    elif given.device != written.device or not (old or given.dtype == written.dtype):
        return
    elif other:
        source = example_of(other.source)
        if source.dim() != written.dim() or not broadcasts_to(source.shape, written.shape):
            return
        _replace(node, pointwise, self, mask, other.source)
    elif not old and fake.share_storage(written, given):
        return  # an error in PyTorch
    elif broadcasts_to(given.shape, (1, *row)):
        _replace(node, pointwise, self, mask, value)
    elif (
        given.dim() == 1 + len(row)
        and (old or not leaves_rows)
        and given.dtype == written.dtype
        and broadcasts_to(given.shape[1:], row)
        and not free_unbacked_symbols(given.shape[0])  # it could turn out to be 1, and broadcast
    ):
        _replace(node, assign_rows, self, mask, value, old is not None)
    else:
        return

    if old:
        node.graph.erase_node(total)
        old.erase()
    if other and other != old:
        other.erase()


def _rewrite_reduction(node: Node, name: str) -> None:
    arguments = arguments_of(node, "input", "dim", "keepdim", "dtype")
    if arguments is None or tensor_of(node) is None:
        return
    selected, dim, keepdim, dtype = arguments
    selection = _Selection.of(selected, node, node)
    if selection is None or keepdim:
        return
    if name in ("max", "min"):  # with an argument they return indices, or compare two tensors
        if dim is not None:
            return
        name = f"a{name}"
    rank, leading = example_of(selected).dim(), example_of(selection.mask).dim()
    listed = dim if isinstance(dim, (tuple, list)) else [] if dim is None else [dim]
    if not all(type(each) is int for each in listed):
        return
    dims = {each % rank for each in listed or range(rank)}
    result = example_of(node).dtype
    if 0 not in dims or not (dtype is None or result.is_floating_point):
        return
    if dtype is not None and result.itemsize < example_of(selected).itemsize:
        return  # a mean narrows after it has summed, and a sum before
    reduced = [*range(leading), *(each + leading - 1 for each in sorted(dims - {0}))]
    _replace(node, reduce_kept, selection.source, selection.mask, name, reduced, result)
    selection.erase(least=0 if name in ("sum", "mean") else 1)
    if name not in ("sum", "mean"):
        aot.forbid_recomputing(node)


def _rewrite_scatter(node: Node, name: str) -> None:
    arguments = arguments_of(node, "input", "mask", "source") or [None] * 3
    self, mask, source = tensors = [tensor_of(each) for each in arguments]
    if any(each is None or each.device != self.device for each in tensors):
        return
    if mask.dtype != torch.bool or source.dtype != self.dtype or self.dtype not in COMMON_DTYPES:
        return
    if name == "masked_scatter" or is_writable(self, mask, source):
        _replace(node, getattr(ops, name).default, *arguments)


_REASONS = {
    assign_where: "an assignment becomes where",
    add_where: "an addition becomes where",
    assign_rows: "an assignment of rows becomes unpack_",
    reduce_kept: "a reduction becomes a masked one",
}


def rewrite(module: GraphModule, pads: bool, keeps_selections: bool) -> list[tuple[Node, str]]:
    """Returns what it changed. If the graph will be padded, work on selections is left for that."""
    changed = []
    after_a_selection: set[Node] = set()  # their sizes may rest on an assumption about its count
    for node in list(module.graph.nodes):
        name, before = name_of(node), node.target
        operands = [example_of(each) for each in node.all_input_nodes]
        if pads and (first_counts(node) or after_a_selection.intersection(node.all_input_nodes)):
            after_a_selection.add(node)
        if node.target is operator.setitem:
            on_selection = symbols.counts_in(operands[:2])
            if not (pads and on_selection) and not (
                keeps_selections and symbols.counts_in(operands)
            ):
                _rewrite_assignment(node, leaves_rows=node.args[2] in after_a_selection)
        elif name in ("sum", "mean", "amax", "amin", "max", "min"):
            sources = [each for x in node.all_input_nodes for each in x.all_input_nodes]
            if not keeps_selections and not (
                pads and symbols.counts_in([example_of(x) for x in sources])
            ):
                _rewrite_reduction(node, name)
        elif name in ("masked_scatter", "masked_scatter_"):
            _rewrite_scatter(node, name)
        if node.target is not before:
            after_a_selection.discard(node)
            changed.append((node, _REASONS.get(node.target, f"{name} becomes torchmask's")))
    module.recompile()
    return changed
