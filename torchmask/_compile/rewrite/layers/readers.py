"""The calls that ignore some rows of an operand, and give the same result if those are zeros.

Each function makes a term for the rows that are read, or raises Unavailable if that may be all.
"""

import math
import operator
import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs import symbols
from torchmask._compat.graphs.shapes import broadcasts_to
from torchmask._compile.ir.calls import plain_example_of
from torchmask._compile.ir.effects import effects_of
from torchmask._compile.ir.tags import side_of
from torchmask._compile.rewrite import row_calls
from torchmask._compile.rewrite.layers.attention import product_of_batches
from torchmask._compile.rewrite.layers.flow import Rows, varies_by_row
from torchmask._compile.rewrite.layers.indices import lone_mask_in, parts_by_dim
from torchmask._compile.rewrite.layers.prelude import Prelude, Term, Unavailable
from torchmask._compile.rewrite.layers.row_shape import RowShape
from torchmask._compile.rewrite.row_calls import Call, Effect

_PICKING = ("getitem", "gather", "take_along_dim", "index_select", "select", "narrow")


class Reader:
    def __init__(self, node: Node, operand: Node, rows: Rows, prelude: Prelude) -> None:
        self._node, self._operand, self._prelude = node, operand, prelude
        self._shape, self._device = rows.shape, rows.batch.device

    def rows_read(self) -> Term:
        node, value = self._node, example_of(self._operand)
        given: list[Any] = []
        map_arg((node.args, node.kwargs), given.append)
        if side_of(node) or not isinstance(value, Tensor) or given.count(self._operand) != 1:
            raise Unavailable
        if any(symbols.expression(each) == 0 for each in value.stride()):
            raise Unavailable  # a copy would not take every view that it takes
        if node.target is row_calls.only_rows:
            return self._where(self._mask(node.args[1]))
        call = row_calls.call_of(node)
        if call is None:
            return self._by_weights()
        if call.effect is Effect.LOSS:
            return self._by_targets()
        if call.name in _PICKING and node.args[:1] == (self._operand,):
            return self._picked(call)
        return self._by_a_mask(call)

    def _mask(self, node: Any) -> Term:
        value = plain_example_of(node)
        if value is None or value.device != self._device:
            raise Unavailable
        return self._prelude.value(node)

    def _factor(self, node: Any) -> Term:
        """Where it is not 0. Its own gradient would need the rows of the other factor."""
        if getattr(example_of(node), "requires_grad", False) and effects_of(self._node).has_grad:
            raise Unavailable
        return self._prelude.call(operator.ne, self._mask(node), 0)

    def _sizes(self) -> list[Any]:
        return self._prelude.sizes(self._shape.sizes)

    def _where(self, mask: Term, shape: RowShape | None = None) -> Term:
        return self._prelude.call(RowShape.rows_with_any, shape or self._shape, mask, self._sizes())

    def _by_a_mask(self, call: Call) -> Term:
        mask, reads_where_set = row_calls.mask_given_to(self._node, call, self._operand)
        given, value = plain_example_of(mask), example_of(self._operand)
        whole = value if call.effect is Effect.MASKED else example_of(self._node)
        shape = self._shape.broadcast_to(whole.shape) if given is not None else None
        if not (shape and broadcasts_to(given.shape, whole.shape) and varies_by_row(given, shape)):
            raise Unavailable
        is_set = self._factor(mask)
        return self._where(
            is_set if reads_where_set else self._prelude.call(operator.invert, is_set), shape
        )

    def _by_targets(self) -> Term:
        loss = row_calls.loss_of(self._node)
        if loss is None or self._node.args[:1] != (self._operand,) or len(self._shape.dims) < 2:
            raise Unavailable
        call = self._prelude.call
        counts = call(operator.ne, self._mask(loss.target), loss.options["ignore_index"])
        return self._where(call("unsqueeze", counts, 1))

    def _by_weights(self) -> Term:
        """As `weights @ h`, or an einsum of the two."""
        node, call, value = self._node, self._prelude.call, example_of(self._operand)
        product = product_of_batches(node)
        if node.target is torch.einsum and len(node.args) == 3 and not node.kwargs:
            weights, is_first = (
                node.args[1 + (node.args[1] is self._operand)],
                node.args[1] is self._operand,
            )
            found = re.fullmatch(r"(\w+),(\w+)->\w*", str(node.args[0]).replace(" ", ""))
            if found is None or any(len(set(each)) < len(each) for each in found.groups()):
                raise Unavailable
            letters = found.groups()[:: 1 if is_first else -1]
        elif product and product.right is self._operand and product.bias is None:
            weights, lead = product.left, "abcdefgh"[: value.dim() - 2]
            letters = f"{lead}yz", f"{lead}xy"
        else:
            raise Unavailable
        given = plain_example_of(weights)
        if given is None or (value.dim(), given.dim()) != tuple(map(len, letters)):
            raise Unavailable
        sizes = dict(zip(letters[1], given.shape, strict=True))
        shape = [sizes.get(each, 1) for each in letters[0]]
        if not broadcasts_to(shape, value.shape):
            raise Unavailable
        return self._where(call(_along, self._factor(weights), *letters))

    def _picked(self, call: Call) -> Term:
        node, prelude, shape = self._node, self._prelude, self._shape
        if call.name == "getitem" and parts_by_dim(node.args[1], len(shape.dims)):
            return self.sliced(True)
        if call.name == "getitem" and (found := lone_mask_in(node.args[1])):
            spare = len(shape.dims) - found[1] - example_of(found[0]).dim()
            index = (..., *[None] * spare)
            return self._where(prelude.call(operator.getitem, self._mask(found[0]), index))
        if symbols.counts_in(example_of(node)) or _picks_within_rows(node, call, shape):
            raise Unavailable
        numbers = prelude.call(_row_numbers, shape, self._sizes(), self._device)
        args, options = prelude.value((node.args[1:], node.kwargs))
        picked = prelude.call(node.target, numbers, *args, **options)
        return prelude.call(_rows_among, picked, self._sizes())

    def sliced(self, is_read: Any) -> Term:
        """For an index of numbers and slices. `is_read` broadcasts to the result."""
        shape, prelude = self._shape, self._prelude
        parts: Any = parts_by_dim(self._node.args[1], len(shape.dims))
        if all(part == slice(None) for part, dim in parts if dim in shape.row_dims):
            raise Unavailable
        index = tuple(
            prelude.value(x) if dim in shape.row_dims else slice(None)
            for x, dim in parts
            if dim is not None
        )
        return self._where(
            prelude.call(_marked, shape, self._sizes(), self._device, index, is_read)
        )


def _picks_within_rows(node: Node, call: Call, shape: RowShape) -> bool:
    if call.name == "getitem":
        return False
    dim = row_calls.dim_argument(node, call)[1]
    return type(dim) is not int or not shape.holds_rows(dim)


def _along(mask: Tensor, wanted: str, given: str) -> Tensor:
    """With the dimensions that einsum would name `wanted`."""
    for dim in reversed(range(len(given))):
        mask = mask if given[dim] in wanted else mask.any(dim)
    shared = [each for each in given if each in wanted]
    mask = mask.permute([shared.index(each) for each in wanted if each in shared])
    return mask[tuple(slice(None) if each in shared else None for each in wanted)]


def _marked(shape: RowShape, sizes: Any, device: Any, index: Any, is_read: Any) -> Tensor:
    marks = shape.blank(sizes, device)
    marks[index] = is_read
    return marks


def _row_numbers(shape: RowShape, sizes: Any, device: torch.device) -> Tensor:
    numbers = torch.arange(math.prod(sizes), device=device).view(sizes)
    return shape.spread(numbers).expand(shape.shape(sizes))


def _rows_among(numbers: Tensor, sizes: Any) -> Tensor:
    blank = numbers.new_zeros(math.prod(sizes), dtype=torch.bool)
    return blank.index_put((numbers.flatten(),), blank.new_ones(())).view(sizes)
