"""Operators that choose between two values for each element."""

from torch import Tensor
from torch.fx import Proxy, has_side_effect

from torchmask._library import ops
from torchmask._ops.arguments import as_fx_call, number, number_or_tensor
from torchmask._types import Number

# The functions name their overload: the dispatcher finds a later one only by failing, slowly.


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
