"""From a padded batch of sequences to the form that variable-length attention takes, and back."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from torchmask._compat.runtime import dispatch
from torchmask._library import ops
from torchmask._ops.arguments import as_fx_call
from torchmask._ops.blend import masked_fill
from torchmask._ops.select import mask_indices, pack, unpack
from torchmask._types import Check, Number


class Unpadded(NamedTuple):
    rows: Tensor
    cu_seqlens: Tensor  # int32: where each sequence starts, and where the last one ends
    position_ids: Tensor  # int64: each row's rank in its sequence, and 0 for a spare row


def _token_mask(name: str, mask: Tensor) -> Tensor:
    if mask.dim() != 2 or mask.is_floating_point() or mask.is_complex():
        raise RuntimeError(
            f"{name}: mask must be [B, T], bool or integer, "
            f"but has shape {list(mask.shape)} and dtype {mask.dtype}"
        )
    return mask if mask.dtype == torch.bool else mask != 0


def _ranks_in_documents(numbers: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's rank in its run of one number, and whether it is the last of that run."""
    changes = numbers[:, 1:] != numbers[:, :-1]
    edge = mask.new_ones(mask[:, :1].shape)
    is_first, is_last = (torch.cat(each, 1) for each in ([edge, changes], [changes, edge]))
    firsts, _ = mask_indices(is_first, is_first.numel())
    runs = ops.where.Scalar(is_first, 1, 0).flatten().cumsum(0) - 1
    ranks = torch.arange(mask.numel(), device=mask.device) - firsts[runs]
    return ranks.view(mask.shape), ops.bool_mul.default(mask, is_last)


def _ends_of_documents(mask: Tensor, is_last: Tensor, documents: int, check: Check) -> Tensor:
    so_far = ops.where.Scalar(mask, 1, 0).flatten().cumsum(0)
    ends, count = pack(so_far, is_last.flatten(), documents, check="none")
    if check != "none":
        message = "unpad: mask holds more documents than `documents` allows"
        dispatch.assert_on_device(count <= documents, message)
    # No padding for the case of none: Triton would read that from before the start of `ends`.
    last = ends.amax(0) if documents else 0
    return torch.where(ends > 0, ends, last)  # a spare one repeats the last


def _covering(bounds: Tensor, size: int, length: int) -> Tensor:
    """With sequences of at most `length` for the spare rows."""
    if length == 0 < size:
        raise RuntimeError("unpad: cover cannot put spare rows into sequences of length 0")
    spare = (size + length - 1) // max(length, 1)
    steps = torch.arange(1, max(spare, 0) + 1, device=bounds.device) * length
    return torch.cat([bounds, (bounds[-1] + steps).clamp(max=size)])


def unpad(
    self: Tensor,
    mask: Tensor,
    size: int | None = None,
    *,
    check: Check = "at_most",
    documents: int | None = None,
    cover: bool = False,
) -> Unpadded:
    """The real tokens of a [B, T, ...] batch as `size` rows, with their bounds and positions.

    `size` and `check` are those of `pack`. Tokens that do not fit are left out of the bounds too.
    With `documents`, the most that there are, each run of one number in `mask` is a sequence.
    Attention kernels leave the rows past the last bound unwritten, so `cover` gives them bounds.
    """
    if isinstance(mask, Proxy):
        return as_fx_call(unpad, self, mask, size, check=check, documents=documents, cover=cover)
    if cover and size is None:
        raise ValueError("unpad: cover needs a size, since without one there are no spare rows")
    if documents is not None and documents < 0:
        raise ValueError(f"unpad: documents must not be negative, but is {documents}")
    numbers, mask = mask, _token_mask("unpad", mask)
    if documents is None:
        ranks = ops.where.Scalar(mask, 1, 0).cumsum(1) - 1
        ends = ops.bool_sum.default(mask, [1]).cumsum(0)
    else:
        canonical = ops.where.Scalar(mask, 1, 0) if numbers is mask else numbers
        ranks, is_last = _ranks_in_documents(canonical, mask)
        ends = _ends_of_documents(mask, is_last, documents, check)
    (rows, positions), _ = pack((self, ranks), mask, size, check=check)
    if size is not None and check == "none":
        ends = ends.clamp(max=size)
    bounds = functional.pad(ends, (1, 0))
    if cover and size is not None:
        bounds = _covering(bounds, size, mask.shape[1])
    return Unpadded(rows, bounds.int(), positions)


def repad(rows: Tensor, mask: Tensor, *, fill: Number = 0) -> Tensor:
    """The inverse of `unpad`: [B, T, ...], with `fill` for padding. It ignores spare rows."""
    if isinstance(mask, Proxy):
        return as_fx_call(repad, rows, mask, fill=fill)
    return spread_rows(rows, _token_mask("repad", mask), fill)


def spread_rows(rows: Tensor, mask: Tensor, fill: Number = 0) -> Tensor:
    padding = masked_fill(rows.new_zeros(()), mask.new_ones(()), fill)
    return unpack(padding.expand((*mask.shape, *rows.shape[1:])), mask, rows)
