"""Rewrites a static graph as it runs, so that more runtimes can take the program.

Inductor's decompositions, which the rules are written for, leave operators that ONNX lacks.
It imports inductor.
"""

import contextlib
import math
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchmask._compat.graphs import private_ops, symbols
from torchmask._compat.runtime import dispatch, trees, writes
from torchmask._strides import unpermuted

aten, prims = torch.ops.aten, torch.ops.prims
_TAKE_TENSORS_TOO = (
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.pow, aten.remainder, aten.fmod),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.clamp_min, aten.clamp_max),
)


def _iota(length: Any, *, start: Any, step: Any, requires_grad: bool, **options: Any) -> Tensor:
    return torch.arange(length, **options) * step + start


def _uniform(like: Tensor, low: float = 0, high: float = 1, **options: Any) -> Tensor:
    """A saved program with torch's own cannot be loaded, since an argument is named `from`."""
    return torch.rand_like(like) * (high - low) + low


def _are_whole(a: Any, b: Any) -> bool:
    dtype = torch.result_type(a, b)
    return not (dtype.is_floating_point or dtype.is_complex)


def _divide(a: Tensor, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    """The ONNX exporter has `div` round in float32, and only `floor_divide` keep every digit."""
    if rounding_mode is None or not _are_whole(a, b):
        return torch.div(a, b, rounding_mode=rounding_mode)
    b = b if isinstance(b, Tensor) else a.new_full((), b, dtype=torch.result_type(a, b))
    floor = torch.floor_divide(a, b)
    return floor if rounding_mode == "floor" else floor + ((floor < 0) & (floor * b != a))


def _divide_as_c_does(a: Tensor, b: Any) -> Tensor:
    return _divide(a, b, rounding_mode="trunc" if _are_whole(a, b) else None)


def _fmod(a: Tensor, b: Any) -> Tensor:
    """onnxruntime's goes through float64."""
    return a - _divide_as_c_does(a, b) * b if _are_whole(a, b) else torch.fmod(a, b)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The ONNX exporter does not broadcast the source."""
    return source.to(target).expand(target.shape).clone(memory_format=torch.contiguous_format)


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The ONNX exporter multiplies by a mask, through which a NaN in padding would pass."""
    x = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    steps = torch.arange(torch.sym_min(*x.shape[-2:]), device=x.device)
    return x.flatten(-2).index_select(-1, steps * (x.shape[-1] + 1))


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


def _assert_as_ours(condition: Tensor, message: str) -> None:
    """ONNX keeps only those."""
    dispatch.assert_on_device(
        condition, message if dispatch.is_our_check(message) else f"torchmask: {message}"
    )


_PORTABLE: dict[Any, Callable[..., Any]] = {
    prims.iota.default: _iota,
    aten.uniform.default: _uniform,
    prims.rev.default: torch.flip,
    prims.convert_element_type.default: lambda x, dtype: x.to(dtype, copy=True),
    prims.device_put.default: lambda x, device, *rest: x.to(device, copy=True),
    prims.div.default: _divide_as_c_does,
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide),
    **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _fmod),
    aten.copy.default: _copy,
    aten.diagonal.default: _diagonal,
    prims.fma.default: lambda a, b, c: a * b + c,
    private_ops.MAX_POOL.default: _max_pool,
    private_ops.MAX_POOL_INDICES.default: lambda indices, *rest: indices,
    # A program takes inputs of any strides.
    **dict.fromkeys((aten.view.default, private_ops.UNCHECKED_VIEW.default), aten.reshape.default),
    **dict.fromkeys(
        (aten.mul.Tensor, aten.mul.Scalar), partial(_with_a_size_as_a_tensor, aten.mul)
    ),
    aten.remainder.Scalar: partial(_with_a_size_as_a_tensor, aten.remainder),
    private_ops.ASSERT: _assert_as_ours,
    aten.where.self: _where,
    aten.amax.default: partial(_over_named_dims, aten.amax.default),
    aten.amin.default: partial(_over_named_dims, aten.amin.default),
}


def _needs_float64(value: Any) -> bool:
    """The ONNX exporter stores each Python float as a float32."""
    return type(value) is float and value == value and array("f", [value])[0] != value


def _with_exact_floats(op: Any, args: Any, options: dict[str, Any]) -> Any:
    """The call with its floats as tensors, or None where that is needless or not possible."""
    if not any(map(_needs_float64, args)) or not hasattr(op, "tags"):
        return None
    tensors = [each for each in args if isinstance(each, Tensor)]
    device = options.get("device") or (tensors[0].device if tensors else None)

    def exact(value: Any) -> Any:
        is_number = type(value) in (int, float)
        return torch.tensor(value, dtype=torch.float64, device=device) if is_number else value

    if op in (aten.full.default, aten.scalar_tensor.default):
        shape = args[0] if op is aten.full.default else ()
        return (
            exact(args[-1]).expand(shape).clone() if options.get("dtype") == torch.float64 else None
        )
    if op.overloadpacket in _TAKE_TENSORS_TOO and any(x.dtype == torch.float64 for x in tensors):
        return op.overloadpacket(*map(exact, args), **options)
    return None


class Portable(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        exact = _with_exact_floats(func, args, options)
        return _PORTABLE.get(func, func)(*args, **options) if exact is None else exact


def _in_its_order(x: Tensor) -> Tensor:
    x = aten.alias.default(x)  # or the trace would forget which of the two is the input
    steps = [symbols.hint(each) or math.inf for each in x.stride()]  # an expanded one goes first
    order = sorted(range(x.dim()), key=lambda dim: -steps[dim])
    if order == sorted(order):
        return aten.contiguous.default(x)  # the method would leave no trace
    return unpermuted(aten.contiguous.default(x.permute(order)), order)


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
