"""Operators that gather the set positions of a mask, and their inverses."""

from collections.abc import Sequence
from typing import Any, overload

from torch import Tensor
from torch.fx import Proxy, has_side_effect

from torchmask._library import ops
from torchmask._ops.arguments import as_fx_call, number, traceable
from torchmask._types import Check, Number


def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    """The elements of `self` where `mask` is set, as a 1-D tensor in row-major order.

    Both arguments broadcast. On CUDA this waits for the count; `pack` with a size does not.
    """
    return ops.masked_select.default(self, mask)


def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy of `self` with successive elements of `source` where `mask` is set.

    `self` and `mask` broadcast. `source` is read in row-major order and may be longer than needed.
    """
    return ops.masked_scatter.default(self, mask, source)


def masked_scatter_(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`masked_scatter` in place. Returns `self`."""
    return ops.masked_scatter_.default(self, mask, source)


def _first_dim(name: str, self: Tensor, mask: Tensor, dim: int, batch_dims: int) -> int:
    """Where in `self` the mask starts."""
    if dim == 0:
        return 0
    first = dim + self.dim() if dim < 0 else dim
    if first < 0 or first > self.dim() or self.shape[first : first + mask.dim()] != mask.shape:
        raise RuntimeError(
            f"{name}: mask of shape {list(mask.shape)} must match the dimensions of self, "
            f"of shape {list(self.shape)}, from dim {dim} on"
        )
    if first and batch_dims:
        raise RuntimeError(f"{name}: batch_dims needs dim=0, but dim is {dim}")
    return first


def _to_front(tensor: Tensor, first: int, count: int) -> Tensor:
    if not first:
        return tensor
    return tensor.movedim(tuple(range(first, first + count)), tuple(range(count)))


def _from_front(tensor: Tensor, first: int, count: int) -> Tensor:
    if not first:
        return tensor
    return tensor.movedim(tuple(range(count)), tuple(range(first, first + count))).contiguous()


def _batch_size(name: str, size: int | None) -> Any:
    if size is None:
        raise RuntimeError(f"{name}: batch_dims needs a size, since each sample has its own count")
    return number(size)


def _pack_several(
    tensors: Sequence[Tensor],
    mask: Tensor,
    size: Any,
    dim: int,
    batch_dims: int,
    fill: Any,
    check: Check,
) -> tuple[tuple[Tensor, ...], Tensor]:
    fills = fill if isinstance(fill, (tuple, list)) else [fill] * len(tensors)
    if not tensors or len(fills) != len(tensors):
        raise RuntimeError(
            "pack: needs at least one tensor, and one fill or one for each, "
            f"but got {len(tensors)} tensors and {len(fills)} fills"
        )
    if batch_dims:
        results = [
            pack(each, mask, size, dim=dim, batch_dims=batch_dims, fill=own, check=check)
            for each, own in zip(tensors, fills, strict=True)
        ]
        return tuple(rows for rows, _ in results), results[0][1]
    if dim != 0:
        firsts = [_first_dim("pack", each, mask, dim, 0) for each in tensors]
        moved = [_to_front(x, first, mask.dim()) for x, first in zip(tensors, firsts, strict=True)]
        packed, count = _pack_several(moved, mask, size, 0, 0, fills, check)
        return tuple(
            _from_front(x, first, 1) for x, first in zip(packed, firsts, strict=True)
        ), count
    scan = traceable(
        ops._pack_dynamic_indexed.default if size is None else ops._pack_indexed.default
    )
    rows, count, index = scan(tensors[0], mask, number(size), fill=number(fills[0]), check=check)
    follow, size = traceable(ops._pack_indexed.next), rows.shape[0]
    rest = [follow(tensors[i], mask, size, number(fills[i]), index) for i in range(1, len(tensors))]
    return (rows, *rest), count


@overload
def pack(
    self: Tensor,
    mask: Tensor,
    size: int | None = None,
    *,
    dim: int = 0,
    batch_dims: int = 0,
    fill: Number = 0,
    check: Check = "at_most",
) -> tuple[Tensor, Tensor]: ...
@overload
def pack(
    self: tuple[Tensor, ...] | list[Tensor],
    mask: Tensor,
    size: int | None = None,
    *,
    dim: int = 0,
    batch_dims: int = 0,
    fill: Number | Sequence[Number] = 0,
    check: Check = "at_most",
) -> tuple[tuple[Tensor, ...], Tensor]: ...
def pack(
    self: Any,
    mask: Tensor,
    size: int | None = None,
    *,
    dim: int = 0,
    batch_dims: int = 0,
    fill: Any = 0,
    check: Check = "at_most",
) -> Any:
    """`self[mask]` in `size` rows, padded with `fill`, and the number of set positions.

    `mask` has the sizes of `self` from `dim` on. The count is an int64 tensor on the same device,
    and is true even past `size`. `check` makes it an error for the count to exceed `size`
    ("at_most"), to differ from it ("exact"), or never ("none", which keeps the first rows).
    Without a size the result has exactly the selected rows, which on CUDA means a host sync.

    Each sample along the first `batch_dims` dimensions is packed on its own. Several tensors, in a
    tuple or list, share one scan of the mask and give a tuple.
    """
    if dim != 0 and isinstance(mask, Proxy):
        options = {"dim": dim, "batch_dims": batch_dims, "fill": fill, "check": check}
        return as_fx_call(pack, self, mask, size, **options)
    if isinstance(self, (tuple, list)):
        return _pack_several(self, mask, size, dim, batch_dims, fill, check)
    if dim != 0 and (first := _first_dim("pack", self, mask, dim, batch_dims)):
        rows, count = pack(_to_front(self, first, mask.dim()), mask, size, fill=fill, check=check)
        return _from_front(rows, first, 1), count
    if batch_dims:
        return traceable(ops.pack.batched)(
            self,
            mask,
            _batch_size("pack", size),
            fill=number(fill),
            check=check,
            batch_dims=batch_dims,
        )
    return traceable(ops.pack.default)(self, mask, number(size), fill=number(fill), check=check)


def _rows_to_front(name: str, self: Tensor, mask: Tensor, rows: Tensor, first: int) -> Tensor:
    if rows.dim() != self.dim() - mask.dim() + 1:
        raise RuntimeError(
            f"{name}: rows must have {self.dim() - mask.dim() + 1} dimensions, "
            f"but has shape {list(rows.shape)}"
        )
    return _to_front(rows, first, 1)


def unpack(
    self: Tensor,
    mask: Tensor,
    rows: Tensor,
    *,
    dim: int = 0,
    batch_dims: int = 0,
    accumulate: bool = False,
    check: Check = "at_most",
) -> Tensor:
    """A copy of `self` after `self[mask] = rows[:count]`, or `+=` with `accumulate`.

    `dim` and `batch_dims` are those of `pack`, and `check` compares the count with the rows on
    offer as there. With "none", set positions past the last row stay as they were.
    """
    if dim != 0 and isinstance(mask, Proxy):
        options = {"dim": dim, "batch_dims": batch_dims, "accumulate": accumulate, "check": check}
        return as_fx_call(unpack, self, mask, rows, **options)
    if dim != 0 and (first := _first_dim("unpack", self, mask, dim, batch_dims)):
        rows = _rows_to_front("unpack", self, mask, rows, first)
        moved = unpack(
            _to_front(self, first, mask.dim()), mask, rows, accumulate=accumulate, check=check
        )
        return _from_front(moved, first, mask.dim())
    if batch_dims:
        return ops.unpack.batched(
            self, mask, rows, accumulate=accumulate, check=check, batch_dims=batch_dims
        )
    return ops.unpack.default(self, mask, rows, accumulate=accumulate, check=check)


@has_side_effect
def unpack_(
    self: Tensor,
    mask: Tensor,
    rows: Tensor,
    *,
    dim: int = 0,
    batch_dims: int = 0,
    accumulate: bool = False,
    check: Check = "at_most",
) -> Tensor:
    """`unpack` in place. Returns `self`."""
    if dim != 0 and isinstance(mask, Proxy):
        options = {"dim": dim, "batch_dims": batch_dims, "accumulate": accumulate, "check": check}
        return as_fx_call(unpack_, self, mask, rows, **options)
    if dim != 0 and (first := _first_dim("unpack_", self, mask, dim, batch_dims)):
        rows = _rows_to_front("unpack_", self, mask, rows, first)
        unpack_(_to_front(self, first, mask.dim()), mask, rows, accumulate=accumulate, check=check)
        return self
    if batch_dims:
        return ops.unpack_.batched(
            self, mask, rows, accumulate=accumulate, check=check, batch_dims=batch_dims
        )
    return ops.unpack_.default(self, mask, rows, accumulate=accumulate, check=check)


def mask_indices(
    mask: Tensor,
    size: int | None = None,
    *,
    batch_dims: int = 0,
    fill: int = -1,
    check: Check = "at_most",
) -> tuple[Tensor, Tensor]:
    """The flat int64 positions that are set, and their number. The options are those of `pack`.

    With `batch_dims`, positions count from the start of their sample.
    """
    if batch_dims:
        return traceable(ops.mask_indices.batched)(
            mask,
            _batch_size("mask_indices", size),
            fill=number(fill),
            check=check,
            batch_dims=batch_dims,
        )
    return traceable(ops.mask_indices.default)(mask, number(size), fill=number(fill), check=check)
