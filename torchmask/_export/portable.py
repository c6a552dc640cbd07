"""Rewrites a static graph as it runs, so that more runtimes can take the program.

Inductor's decompositions, which the rules are written for, leave operators that ONNX lacks.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchmask._compat import trees, writes

aten = torch.ops.aten


def _iota(length: Any, *, start: Any, step: Any, requires_grad: bool, **options: Any) -> Tensor:
    return torch.arange(length, **options) * step + start


def _divide(a: Tensor, b: Any) -> Tensor:
    is_whole = not (a.is_floating_point() or a.is_complex())
    return torch.div(a, b, rounding_mode="trunc" if is_whole else None)


def _max_pool(x: Tensor, kernel: list[int], *options: Any) -> Any:
    """Its indices stand in for the offsets, which only the step back to indices reads."""
    return getattr(aten, f"max_pool{len(kernel)}d_with_indices")(x, kernel, *options)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """onnxruntime has no Where for bools."""
    if a.dtype == b.dtype == torch.bool:
        return (condition & a) | (~condition & b)
    return torch.where(condition, a, b)


def _over_named_dims(op: Any, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    return op(x, dim or list(range(x.dim())), keepdim)


def _with_a_size_as_a_tensor(op: Any, x: Tensor, other: Any) -> Tensor:
    """The ONNX exporter takes the second operand of these for a constant."""
    if isinstance(other, torch.SymInt):
        other = torch.full((), other, dtype=torch.result_type(x, 1), device=x.device)
    return op(x, other)


# By name, since some exist only once inductor is loaded.
_PORTABLE: dict[str, Callable[..., Any]] = {
    "prims.iota.default": _iota,
    "prims.rev.default": torch.flip,
    "prims.convert_element_type.default": lambda x, dtype: x.to(dtype, copy=True),
    "prims.device_put.default": lambda x, device, *rest: x.to(device, copy=True),
    "prims.div.default": _divide,
    "prims.fma.default": lambda a, b, c: a * b + c,
    "prims._low_memory_max_pool_with_offsets.default": _max_pool,
    "prims._low_memory_max_pool_offsets_to_indices.default": lambda indices, *rest: indices,
    # A program takes inputs of any strides.
    **dict.fromkeys(("aten.view.default", "aten._unsafe_view.default"), aten.reshape.default),
    **dict.fromkeys(
        ("aten.mul.Tensor", "aten.mul.Scalar"), partial(_with_a_size_as_a_tensor, aten.mul)
    ),
    "aten.remainder.Scalar": partial(_with_a_size_as_a_tensor, aten.remainder),
    "aten.where.self": _where,
    "aten.amax.default": partial(_over_named_dims, aten.amax.default),
    "aten.amin.default": partial(_over_named_dims, aten.amin.default),
}


class Portable(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _PORTABLE.get(str(func), func)(*args, **(kwargs or {}))


def _in_its_order(x: Tensor) -> Tensor:
    from torchmask._compat import symbols  # it imports sympy, which is slow

    x = aten.alias.default(x)  # or the trace would forget which of the two is the input
    steps = [symbols.hint(each) or math.inf for each in x.stride()]  # an expanded one goes first
    order = sorted(range(x.dim()), key=lambda dim: -steps[dim])
    if order == sorted(order):
        return aten.contiguous.default(x)  # the method would leave no trace
    back = [order.index(dim) for dim in range(x.dim())]
    return aten.contiguous.default(x.permute(order)).permute(back)


@contextlib.contextmanager
def laid_out_as_traced(arguments: Any) -> Iterator[Any]:
    """A program does not check strides, and the graph has dropped each copy that the examples did
    not need. Fused attention, for one, would read other inputs wrongly."""
    leaves, structure = trees.tree_flatten(arguments)
    strided = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.dim() > 0}
    dense = {i: _in_its_order(x) for i, x in strided.items()}
    versions = {i: writes.version_of(x) for i, x in dense.items()}
    yield trees.tree_unflatten([dense.get(i, x) for i, x in enumerate(leaves)], structure)
    for i, x in dense.items():
        if writes.version_of(x) != versions[i]:
            strided[i].copy_(x)
