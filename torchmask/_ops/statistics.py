"""Statistics and softmax over the elements that a mask keeps, by the rules of the reductions."""

import math

import torch
from torch import Tensor

from torchmask._library import ops
from torchmask._ops.arguments import dim_list, number, traceable
from torchmask._types import Dims, Number


class _Default(float):
    """With dynamic shapes, dynamo would make a plain float default symbolic, and trace twice."""


_EPS = _Default(1e-8)


def masked_var(
    self: Tensor,
    mask: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    correction: float = 1,
    dtype: torch.dtype | None = None,
    empty: Number | None = None,
) -> Tensor:
    """The variance of the kept elements, or `empty` (NaN) if there are at most `correction`."""
    return traceable(ops.masked_var.default)(
        self,
        mask,
        dim_list(dim),
        keepdim,
        empty=number(empty),
        dtype=dtype,
        correction=number(correction),
    )


def masked_std(
    self: Tensor,
    mask: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    correction: float = 1,
    dtype: torch.dtype | None = None,
    empty: Number | None = None,
) -> Tensor:
    """The square root of `masked_var`, or `empty` (NaN) where that has too few elements."""
    return traceable(ops.masked_std.default)(
        self,
        mask,
        dim_list(dim),
        keepdim,
        empty=number(empty),
        dtype=dtype,
        correction=number(correction),
    )


def masked_whiten(
    self: Tensor, mask: Tensor, dim: Dims = None, *, correction: float = 1, eps: float = _EPS
) -> Tensor:
    """`(self - mean) / sqrt(var + eps)` where kept. It is 0 where dropped, or too few are kept."""
    eps = 1e-8 if isinstance(eps, _Default) else eps
    return traceable(ops.masked_whiten.default)(
        self, mask, dim_list(dim), correction=number(correction), eps=number(eps)
    )


def masked_logsumexp(
    self: Tensor,
    mask: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    empty: Number | None = None,
) -> Tensor:
    """`log(sum(exp(x)))` of the kept elements, or `empty` (-inf) if there are none."""
    return traceable(ops.masked_logsumexp.default)(
        self, mask, dim_list(dim), keepdim, empty=number(empty), dtype=dtype
    )


def masked_argmax(
    self: Tensor, mask: Tensor, dim: int | None = None, keepdim: bool = False, *, empty: int = -1
) -> Tensor:
    """The position in `self` of the first kept maximum or NaN, or `empty` if nothing is kept."""
    return traceable(ops.masked_argmax.default)(
        self, mask, dim_list(dim), keepdim, empty=number(empty)
    )


def masked_argmin(
    self: Tensor, mask: Tensor, dim: int | None = None, keepdim: bool = False, *, empty: int = -1
) -> Tensor:
    """The position in `self` of the first kept minimum or NaN, or `empty` if nothing is kept."""
    return traceable(ops.masked_argmin.default)(
        self, mask, dim_list(dim), keepdim, empty=number(empty)
    )


def masked_softmax(
    self: Tensor, mask: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The softmax of the kept elements, and exactly 0 where dropped."""
    return traceable(ops.masked_softmax.default)(self, mask, dim_list(dim), dtype=dtype)


def masked_log_softmax(
    self: Tensor,
    mask: Tensor,
    dim: int = -1,
    *,
    dtype: torch.dtype | None = None,
    fill: float = -math.inf,
) -> Tensor:
    """The log-softmax of the kept elements, and `fill` where dropped."""
    return traceable(ops.masked_log_softmax.default)(
        self, mask, dim_list(dim), dtype=dtype, fill=number(fill)
    )
