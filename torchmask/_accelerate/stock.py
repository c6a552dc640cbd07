"""The stock calls that `accelerate` serves, and when torchmask's answer is exactly PyTorch's."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchmask._compat import eager
from torchmask._library import has_kernels, ops
from torchmask._ops import blend, select
from torchmask._types import COMMON_DTYPES

_DTYPES = COMMON_DTYPES | {torch.complex64, torch.complex128}
_PLAIN = (Tensor, torch.nn.Parameter)
_NUMBERS = (bool, int, float, complex)


class Declined(Exception):
    """The reason that a call is left to PyTorch."""


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def _is_row_major(tensor: Tensor, first_dim: int = 0) -> bool:
    """Whether PyTorch, which orders a result's dimensions by stride, would keep their order."""
    dims = zip(tensor.stride()[first_dim:], tensor.shape[first_dim:], strict=True)
    return all(
        outer > inner or (outer == inner and size == 1)
        for (outer, _), (inner, size) in pairwise(dim for dim in dims if dim[0])
    )


def _require_apart(self: Tensor, *others: Any) -> None:
    """PyTorch refuses some overlaps and reads half-written data in others."""
    written = self.untyped_storage()
    for other in others:
        if isinstance(other, Tensor):
            read = other.untyped_storage()
            gap = read.data_ptr() - written.data_ptr()
            _require(not -read.nbytes() < gap < written.nbytes(), "arguments that share memory")


def _where(condition: Tensor, self: Any, other: Any) -> Tensor:
    # The two libraries choose the same strides if no operand is permuted, or if the first one
    # settles the whole order.
    tensors = [each for each in (condition, self, other) if isinstance(each, Tensor)]
    if not all(map(_is_row_major, tensors)):
        strides, shape = condition.stride(), condition.shape
        _require(
            all(each.shape == shape or each.dim() == 0 for each in tensors)
            and len({0, *strides}) > len(strides)
            and 1 not in shape,
            "a layout whose result has other strides",
        )
    return blend.where(condition, self, other)


def _fill_value(value: Any) -> Any:
    # Its gradient is a sum, which the two libraries take in different orders.
    _require(not getattr(value, "requires_grad", False), "a fill value that needs a gradient")
    return value


def _masked_fill(mask: Tensor, self: Tensor, value: Any) -> Tensor:
    return blend.masked_fill(self, mask, _fill_value(value))


def _masked_fill_(mask: Tensor, self: Tensor, value: Any) -> Tensor:
    _require_apart(self, mask, value)
    return blend.masked_fill_(self, mask, _fill_value(value))


def _masked_scatter(mask: Tensor, self: Tensor, source: Tensor) -> Tensor:
    return select.masked_scatter(self, mask, source)


def _masked_scatter_(mask: Tensor, self: Tensor, source: Tensor) -> Tensor:
    _require_apart(self, mask, source)
    return select.masked_scatter_(self, mask, source)


def _masked_select(mask: Tensor, self: Tensor) -> Tensor:
    return select.masked_select(self, mask)


def _require_leading(mask: Tensor, self: Tensor) -> None:
    _require(mask.dim() > 0, "a 0-dim mask")
    _require(mask.shape == self.shape[: mask.dim()], "a mask of another shape")


def _getitem(mask: Tensor, self: Tensor) -> Tensor:
    _require_leading(mask, self)
    _require(_is_row_major(self, mask.dim()), "a layout whose result has other strides")
    rows = select.pack(self, mask)[0]
    _require(rows.numel() or rows.dim() == 1, "an empty tensor")  # its strides would differ
    return rows


def _setitem(mask: Tensor, self: Tensor, value: Any) -> None:
    _require_leading(mask, self)
    _require_apart(self, mask, value)
    row = self.shape[mask.dim() :]
    if isinstance(value, Tensor):
        _require(value.dtype == self.dtype, "a value of another dtype")
        _require(value.dim() <= len(row) + 1, "a value with extra dimensions")
    if not isinstance(value, Tensor) or value.numel() == 1:
        value = value.reshape(()) if isinstance(value, Tensor) else value
        blend.masked_fill_(self, mask[(..., *[None] * len(row))], _fill_value(value))
        return
    # Outside a capture, wait for the count as PyTorch does: a mismatch is then an ordinary error.
    one_each = value.dim() > len(row) and len(value) != 1
    checked_inside = self.is_cpu or torch.cuda.is_current_stream_capturing()
    count = len(value) if one_each and checked_inside else int(ops.bool_sum.default(mask))
    sizes = zip(reversed(value.shape), reversed((count, *row)), strict=False)
    _require(all(size in (1, wanted) for size, wanted in sizes), "a value of another shape")
    rows = value if value.shape == (count, *row) else value.expand(count, *row)
    select.unpack_(self, mask, rows, check="exact")


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _check_operands(mask: Any, *others: Any) -> None:
    _require(isinstance(mask, Tensor), "mixed indices")
    for each in (mask, *others):
        if type(each) in _NUMBERS:
            _require(type(each) is not int or -(2**63) <= each < 2**63, "an integer beyond int64")
            continue
        _require(type(each) in _PLAIN, "a subclass, or neither a tensor nor a number")
        _require(each.layout == torch.strided and not each.is_nested, "a sparse or nested tensor")
        _require(has_kernels(each), "a device with no kernels")
        _require(each.device == mask.device, "mixed devices")
        _require(each.dtype in _DTYPES, "a dtype that PyTorch supports only in part")
        _require(each.numel(), "an empty tensor")
    _require(mask.dtype == torch.bool, "a mask that is not bool")


@dataclass(frozen=True)
class StockCall:
    name: str
    run: Callable[..., Any]  # takes the mask first
    parameters: tuple[str, ...]  # as PyTorch names them
    mask_at: int = 1
    saves_like_stock: bool = True

    def is_masked(self, args: Any, kwargs: Any) -> bool:
        """False for `where(condition)` and for indexing without a mask."""
        if self.parameters[1] != "index":
            return len(args) + len(kwargs) >= len(self.parameters)
        return any(map(_is_mask, args[1])) if type(args[1]) is tuple else _is_mask(args[1])

    def serve(self, args: Any, kwargs: Any) -> Any:
        """Raises Declined, before it changes anything, if the call is PyTorch's to make."""
        _require(kwargs.get("out") is None, "out=")
        _require(not (torch.jit.is_tracing() or torch.compiler.is_exporting()), "tracing")
        _require(not eager.in_function_transform(), "a torch.func transform")
        if eager.has_saved_tensor_hooks():
            # A checkpoint runs its code again in backward, where PyTorch serves it. Both runs must
            # save the same tensors, and in a selective checkpoint call the same operators.
            _require(self.saves_like_stock and not eager.has_dispatch_mode(), "a checkpoint")
        named = set(self.parameters[len(args) :])
        _require(
            len(args) <= len(self.parameters) and set(kwargs) - {"out"} == named,
            "arguments of another name",
        )
        operands = [*args, *(kwargs[name] for name in self.parameters[len(args) :])]
        mask = operands.pop(self.mask_at)
        _check_operands(mask, *operands)
        return self.run(mask, *operands)


_SELECT = StockCall("masked_select", _masked_select, ("input", "mask"), saves_like_stock=False)
_SCATTER = StockCall("masked_scatter", _masked_scatter, ("input", "mask", "source"))
_FILL = StockCall("masked_fill", _masked_fill, ("input", "mask", "value"))

STOCK_CALLS: dict[Any, StockCall] = {
    torch.masked_select: _SELECT,
    Tensor.masked_select: _SELECT,
    torch.masked_scatter: _SCATTER,
    Tensor.masked_scatter: _SCATTER,
    Tensor.masked_scatter_: StockCall("masked_scatter_", _masked_scatter_, _SCATTER.parameters),
    torch.masked_fill: _FILL,
    Tensor.masked_fill: _FILL,
    Tensor.masked_fill_: StockCall("masked_fill_", _masked_fill_, _FILL.parameters),
    torch.where: StockCall("where", _where, ("condition", "input", "other"), mask_at=0),
    Tensor.where: StockCall("where", _where, ("input", "condition", "other")),
    Tensor.__getitem__: StockCall("x[mask]", _getitem, ("input", "index"), saves_like_stock=False),
    Tensor.__setitem__: StockCall(
        "x[mask] = value", _setitem, ("input", "index", "value"), saves_like_stock=False
    ),
}
