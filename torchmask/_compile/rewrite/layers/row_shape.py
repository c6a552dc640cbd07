"""Where the rows of a batch lie in a tensor, and how they are packed and unpacked.

A batch has axes, mostly two: its sequences, and the places in each. Packed, the last axis holds all
kept rows and the others have size 1. So a tensor keeps its rank, and most calls need no change.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from torchmask._compat.graphs import symbols
from torchmask._ops.sequences import spread_rows


@dataclass(frozen=True)
class Axis:
    number: int


Dim = tuple[int | Axis, ...]  # the factors of one dimension, from the outermost on


def _quotient(a: Any, b: Any) -> Any:
    """None unless it is whole for all sizes."""
    found = a / b if (a / b).is_Rational else sympy.cancel(a / b)
    return found if sympy.denom(sympy.together(found)) == 1 else None


@dataclass(frozen=True)
class RowShape:
    """Only an axis may have a symbolic size."""

    dims: tuple[Dim, ...]
    sizes: tuple[Any, ...]  # of the axes, as formulas

    @staticmethod
    def with_rows_in_front(shape: Sequence[Any]) -> "RowShape | None":
        """Each dimension but the last is an axis."""
        *lead, last = map(symbols.expression, shape)
        sizes = tuple(each for each in lead if each != 1)
        axes = map(Axis, range(len(sizes)))
        dims = [(1,) if each == 1 else (next(axes),) for each in lead]
        is_usable = sizes and 0 not in (*sizes, last) and last.is_Integer
        return RowShape((*dims, (int(last),)), sizes) if is_usable else None

    def holds_rows(self, dim: int) -> bool:
        return any(isinstance(each, Axis) for each in self.dims[dim])

    @property
    def row_dims(self) -> list[int]:
        return list(filter(self.holds_rows, range(len(self.dims))))

    def axis_at(self, dim: int) -> Axis | None:
        """If the dimension is one axis and nothing else."""
        first, *rest = self.dims[dim]
        return first if isinstance(first, Axis) and not rest else None

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        return [math.prod(_sizes_of(dim, sizes)) for dim in self.dims]

    def packed_sizes(self, rows: Any) -> list[Any]:
        return [*[1] * (len(self.sizes) - 1), rows]

    def rearranged(self, order: Iterable[int | None], shape: Sequence[Any]) -> "RowShape | None":
        """For a tensor of `shape`, whose dimensions are these of ours, or new ones for None.
        Those that hold no rows may have another size."""
        dims, sizes, order = [], self.shape(self.sizes), list(order)
        if len(order) != len(shape) or not set(self.row_dims) <= set(order):
            return None
        for old, size in zip(order, map(symbols.expression, shape), strict=True):
            if old is not None and self.holds_rows(old):
                if size != sizes[old] and sympy.expand(size - sizes[old]) != 0:
                    return None
                dims.append(self.dims[old])
            elif size.is_Integer:
                dims.append((int(size),))
            else:
                return None
        return RowShape(tuple(dims), self.sizes)

    def broadcast_to(self, shape: Sequence[Any]) -> "RowShape | None":
        rank = len(self.dims)
        return self.rearranged([*[None] * (len(shape) - rank), *range(rank)], shape)

    def reshaped(self, shape: Sequence[Any]) -> "RowShape | None":
        """None if an axis would be cut in two."""
        pending, dims = _merged(x for dim in self.dims for x in dim), []
        if 0 in pending:
            return None
        for rest in map(symbols.expression, shape):
            dim: list[int | Axis] = []
            while rest != 1:
                if not pending:
                    return None
                factor = pending.pop(0)
                if isinstance(factor, int) and rest.is_Integer and 0 < rest < factor:
                    if factor % int(rest):
                        return None
                    pending.insert(0, factor // int(rest))
                    factor = int(rest)
                dim.append(factor)
                if (rest := _quotient(rest, *_sizes_of([factor], self.sizes))) is None:
                    return None
            dims.append(tuple(dim) or (1,))
        return None if pending else RowShape(tuple(dims), self.sizes)

    # These run while AOT autograd traces.

    def _rows_first(self, x: Tensor, sizes: Sequence[Any]) -> Tensor:
        """A tensor that broadcasts to our shape, as [*sizes, ...]."""
        x = x[(None,) * (len(self.dims) - x.dim())]
        full, split, places = list(x.shape), [], dict[int, int]()
        for at, dim in enumerate(self.dims):
            if not self.holds_rows(at):
                split.append(x.shape[at])
                continue
            full[at] = math.prod(_sizes_of(dim, sizes))
            places |= {x.number: len(split) + n for n, x in enumerate(dim) if isinstance(x, Axis)}
            split += _sizes_of(dim, sizes)
        axes = list(range(len(sizes)))
        return x.expand(full).reshape(split).movedim([places[each] for each in axes], axes)

    def _from_rows(self, rows: Tensor, sizes: Sequence[Any]) -> Tensor:
        """The reverse, for [rows, ...]."""
        factors = [x for dim in self.dims for x in dim]
        axes = list(range(len(sizes)))
        x = rows.reshape(*sizes, *rows.shape[1:])
        x = x.movedim(axes, [factors.index(Axis(each)) for each in axes])
        split = iter(x.shape)
        return x.reshape([math.prod([next(split) for _ in dim]) for dim in self.dims])

    def _as_rows(self, x: Tensor, sizes: Sequence[Any]) -> Tensor:
        x = self._rows_first(x, sizes)
        return x.reshape(math.prod(sizes), *x.shape[len(sizes) :])

    def pack(self, x: Tensor, keep: Tensor, index: Tensor) -> Tensor:
        """`keep` has the sizes of the axes, and `index` the flat positions of the kept rows."""
        rows = self._as_rows(x, keep.shape).index_select(0, index)
        return self._from_rows(rows, self.packed_sizes(index.shape[0]))

    def unpack(self, x: Tensor, keep: Tensor, index: Tensor) -> Tensor:
        """With zeros in the other rows."""
        rows = self._as_rows(x, self.packed_sizes(index.shape[0]))
        return self._from_rows(spread_rows(rows, keep.flatten()), keep.shape)

    def pack_fewer(
        self, x: Tensor, rows: Sequence[Tensor], fewer: Sequence[Tensor], window: Any
    ) -> Tensor:
        """From one mask and index to another, whose batch is the `window` of slices of ours."""
        (keep, index), (keep_fewer, index_fewer) = rows, fewer
        sources = _slots_of(keep)[window].flatten()[index_fewer]
        targets = torch.full_like(keep, -1, dtype=torch.int64)
        targets[window] = torch.where(keep_fewer, _slots_of(keep_fewer), -1)
        is_real = torch.arange(index.shape[0], device=keep.device) < keep.sum()
        targets = torch.where(is_real, targets.flatten()[index], -1)
        moved = _MovedRows.apply(
            self._as_rows(x, self.packed_sizes(index.shape[0])), sources, targets
        )
        return self._from_rows(moved, self.packed_sizes(index_fewer.shape[0]))

    def rows_with_any(self, mask: Tensor, sizes: Sequence[Any]) -> Tensor:
        """For a mask that broadcasts to our shape."""
        mask = self._rows_first(mask, sizes)
        return mask.flatten(len(sizes)).any(-1) if mask.dim() > len(sizes) else mask

    def spread(self, of_rows: Tensor) -> Tensor:
        """A value for each row, in a tensor that broadcasts to our shape."""
        others = [
            each if self.holds_rows(at) else 1
            for at, dim in enumerate(self.dims)
            for each in dim
            if isinstance(each, int)
        ]
        column = of_rows.reshape(of_rows.numel(), *[1] * len(others))
        return self._from_rows(column.expand(-1, *others), of_rows.shape)

    def blank(self, sizes: Sequence[Any], device: torch.device) -> Tensor:
        """A mask with nothing set, whose dimensions without rows have size 1."""
        shape = [x if self.holds_rows(at) else 1 for at, x in enumerate(self.shape(sizes))]
        return torch.zeros(shape, dtype=torch.bool, device=device)


class _MovedRows(torch.autograd.Function):
    """Backward gathers too, which inductor fuses. A row with no target has -1."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(targets)
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (targets,) = ctx.saved_tensors
        has_one = (targets >= 0)[(..., *[None] * (grad.dim() - 1))]
        return torch.where(has_one, grad.index_select(0, targets.clamp(min=0)), 0), None, None


def _slots_of(keep: Tensor) -> Tensor:
    return (keep.flatten().cumsum(0) - 1).view(keep.shape)


def _sizes_of(factors: Iterable[int | Axis], sizes: Sequence[Any]) -> list[Any]:
    return [sizes[each.number] if isinstance(each, Axis) else each for each in factors]


def _merged(factors: Iterable[int | Axis]) -> list[int | Axis]:
    found: list[int | Axis] = []
    for each in (x for x in factors if x != 1):
        if isinstance(each, int) and found and isinstance(found[-1], int):
            found[-1] *= each
        else:
            found.append(each)
    return found
