"""Bool algebra. Any non-zero byte is true, and every result is 0 or 1."""

from torch import Tensor

from torchmask._library import ops
from torchmask._ops.arguments import dim_list, traceable
from torchmask._types import Dims


def bool_add(self: Tensor, other: Tensor) -> Tensor:
    """Elementwise OR, which is also the maximum. The arguments broadcast."""
    return ops.bool_add.default(self, other)


def bool_mul(self: Tensor, other: Tensor) -> Tensor:
    """Elementwise AND, which is also the minimum. The arguments broadcast."""
    return ops.bool_mul.default(self, other)


def bool_not(self: Tensor) -> Tensor:
    """Elementwise NOT. Use it for `-mask` and `1 - mask`; `a - b` is `bool_mul(a, bool_not(b))`."""
    return ops.bool_not.default(self)


def bool_sum(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The int64 number of true elements along `dim`, or in all."""
    return traceable(ops.bool_sum.default)(self, dim_list(dim), keepdim)


def bool_any(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element along `dim`, or at all, is true. False over nothing."""
    return traceable(ops.bool_any.default)(self, dim_list(dim), keepdim)


def bool_all(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element along `dim`, or at all, is true. True over nothing."""
    return traceable(ops.bool_all.default)(self, dim_list(dim), keepdim)


def bool_min(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`bool_all`, except that reducing nothing is an error."""
    return traceable(ops.bool_min.default)(self, dim_list(dim), keepdim)


def bool_max(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`bool_any`, except that reducing nothing is an error."""
    return traceable(ops.bool_max.default)(self, dim_list(dim), keepdim)
