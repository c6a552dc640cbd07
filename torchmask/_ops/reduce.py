"""Reductions over the elements that a mask keeps.

`mask` broadcasts to `self`. A dropped NaN or infinity reaches neither the result nor the gradient.
"""

import torch
from torch import Tensor

from torchmask._library import ops
from torchmask._ops.arguments import dim_list, number, traceable
from torchmask._types import Dims, Number


def masked_sum(
    self: Tensor,
    mask: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    empty: Number | None = None,
) -> Tensor:
    """The sum of the kept elements (int64 for integers), or `empty` (0) if there are none."""
    if dtype is not None:
        return traceable(ops.masked_sum.dtype)(
            self, mask, dim_list(dim), keepdim, empty=number(empty), dtype=dtype
        )
    return traceable(ops.masked_sum.default)(
        self, mask, dim_list(dim), keepdim, empty=number(empty)
    )


def masked_mean(
    self: Tensor,
    mask: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    empty: Number | None = None,
) -> Tensor:
    """The mean of the kept elements, or `empty` (NaN) if there are none."""
    if dtype is not None:
        return traceable(ops.masked_mean.dtype)(
            self, mask, dim_list(dim), keepdim, empty=number(empty), dtype=dtype
        )
    return traceable(ops.masked_mean.default)(
        self, mask, dim_list(dim), keepdim, empty=number(empty)
    )


def masked_amax(
    self: Tensor,
    mask: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    empty: Number | None = None,
) -> Tensor:
    """The largest kept element, or `empty` (the lowest value, such as -inf) if there is none."""
    return traceable(ops.masked_amax.default)(
        self, mask, dim_list(dim), keepdim, empty=number(empty)
    )


def masked_amin(
    self: Tensor,
    mask: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    empty: Number | None = None,
) -> Tensor:
    """The smallest kept element, or `empty` (the highest value, such as inf) if there is none."""
    return traceable(ops.masked_amin.default)(
        self, mask, dim_list(dim), keepdim, empty=number(empty)
    )
