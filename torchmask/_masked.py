"""Operators that move data by a mask."""

from torch import Tensor
from torch.fx import Proxy, has_side_effect

from torchmask._arguments import as_fx_call, number, number_or_tensor, traceable
from torchmask._library import ops
from torchmask._types import Check, Number

# The functions name their overload: the dispatcher finds a later one only by failing, slowly.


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


def masked_fill(self: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    """A copy of `self` with `value`, a number or a 0-dim tensor, where `mask` is set."""
    value = number_or_tensor(value)
    if isinstance(value, Tensor):
        return ops.masked_fill.Tensor(self, mask, value)
    if isinstance(value, Proxy):
        return as_fx_call(masked_fill, self, mask, value)
    return ops.masked_fill.default(self, mask, value)


@has_side_effect
def masked_fill_(self: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    """`masked_fill` in place. Returns `self`."""
    value = number_or_tensor(value)
    if isinstance(value, Tensor):
        return ops.masked_fill_.Tensor(self, mask, value)
    if isinstance(value, Proxy):
        return as_fx_call(masked_fill_, self, mask, value)
    return ops.masked_fill_.default(self, mask, value)


def where(condition: Tensor, self: Tensor | Number, other: Tensor | Number) -> Tensor:
    """`self` where `condition` is set and `other` elsewhere, broadcast and type-promoted."""
    if isinstance(self, Tensor) and isinstance(other, Tensor):
        return ops.where.default(condition, self, other)
    if isinstance(self, Proxy) or isinstance(other, Proxy):
        return as_fx_call(where, condition, number(self), number(other))
    self, other = number_or_tensor(self), number_or_tensor(other)
    if isinstance(self, Tensor):
        op = ops.where.default if isinstance(other, Tensor) else ops.where.ScalarOther
    else:
        op = ops.where.ScalarSelf if isinstance(other, Tensor) else ops.where.Scalar
    return op(condition, self, other)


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
