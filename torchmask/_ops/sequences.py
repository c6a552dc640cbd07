"""From a padded batch of sequences to the form that variable-length attention takes, and back."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from torchmask._library import ops
from torchmask._ops.arguments import as_fx_call
from torchmask._ops.blend import masked_fill
from torchmask._ops.select import pack, unpack
from torchmask._types import Check, Number


class Unpadded(NamedTuple):
    rows: Tensor
    cu_seqlens: Tensor  # int32 of [B + 1]: where each sequence starts, and where the last one ends
    position_ids: Tensor  # int64: each row's rank in its sequence, and 0 for a spare row


def _token_mask(name: str, mask: Tensor) -> Tensor:
    if mask.dim() != 2 or mask.is_floating_point() or mask.is_complex():
        raise RuntimeError(
            f"{name}: mask must be [B, T], bool or integer, "
            f"but has shape {list(mask.shape)} and dtype {mask.dtype}"
        )
    return mask if mask.dtype == torch.bool else mask != 0


def unpad(
    self: Tensor, mask: Tensor, size: int | None = None, *, check: Check = "at_most"
) -> Unpadded:
    """The real tokens of a [B, T, ...] batch as `size` rows, with their bounds and positions.

    `size` and `check` are those of `pack`. Tokens that do not fit are left out of the bounds too.
    """
    if isinstance(mask, Proxy):
        return as_fx_call(unpad, self, mask, size, check=check)
    mask = _token_mask("unpad", mask)
    ranks = ops.where.Scalar(mask, 1, 0).cumsum(1) - 1
    (rows, positions), _ = pack((self, ranks), mask, size, check=check)
    ends = ops.bool_sum.default(mask, [1]).cumsum(0)
    if size is not None and check == "none":
        ends = ends.clamp(max=size)
    return Unpadded(rows, functional.pad(ends.int(), (1, 0)), positions)


def repad(rows: Tensor, mask: Tensor, *, fill: Number = 0) -> Tensor:
    """The inverse of `unpad`: [B, T, ...], with `fill` for padding. It ignores spare rows."""
    if isinstance(mask, Proxy):
        return as_fx_call(repad, rows, mask, fill=fill)
    return spread_rows(rows, _token_mask("repad", mask), fill)


def spread_rows(rows: Tensor, mask: Tensor, fill: Number = 0) -> Tensor:
    padding = masked_fill(rows.new_zeros(()), mask.new_ones(()), fill)
    return unpack(padding.expand((*mask.shape, *rows.shape[1:])), mask, rows)
