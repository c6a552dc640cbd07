"""Operators that gather the set positions of a mask, and their inverses."""

from torch import Tensor

from torchmask._library import ops
from torchmask._ops.arguments import number, traceable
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


def pack(
    self: Tensor,
    mask: Tensor,
    size: int | None = None,
    *,
    fill: Number = 0,
    check: Check = "at_most",
) -> tuple[Tensor, Tensor]:
    """`self[mask]` in `size` rows, padded with `fill`, and the number of set positions.

    `mask` has the leading sizes of `self`. The count is a 0-dim int64 tensor on the same device,
    and is true even past `size`. `check` makes it an error for the count to exceed `size`
    ("at_most"), to differ from it ("exact"), or never ("none", which keeps the first rows).
    Without a size the result has exactly the selected rows, which on CUDA means a host sync.
    """
    return traceable(ops.pack.default)(self, mask, number(size), fill=number(fill), check=check)


def unpack(
    self: Tensor, mask: Tensor, rows: Tensor, *, accumulate: bool = False, check: Check = "at_most"
) -> Tensor:
    """A copy of `self` after `self[mask] = rows[:count]`, or `+=` with `accumulate`.

    `check` compares the count with `len(rows)` as in `pack`. With "none", set positions past the
    last row stay as they were.
    """
    return ops.unpack.default(self, mask, rows, accumulate=accumulate, check=check)


def unpack_(
    self: Tensor, mask: Tensor, rows: Tensor, *, accumulate: bool = False, check: Check = "at_most"
) -> Tensor:
    """`unpack` in place. Returns `self`."""
    return ops.unpack_.default(self, mask, rows, accumulate=accumulate, check=check)


def mask_indices(
    mask: Tensor, size: int | None = None, *, fill: int = -1, check: Check = "at_most"
) -> tuple[Tensor, Tensor]:
    """The flat int64 positions that are set, and their number. The options are those of `pack`."""
    return traceable(ops.mask_indices.default)(mask, number(size), fill=number(fill), check=check)
