"""Under torch.compile, turns pointwise operators into primitives that inductor can fuse.

On the CPU, inductor loads a bool from memory with a branch for each element, and assumes that the
byte is 0 or 1. A torchmask kernel therefore first turns such a mask into float16, the smallest
type that inductor loads quickly with both AVX2 and AVX-512. bench/fusion.py measures the result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.graphs import aot, inductor
from torchmask._library import ops, overloads
from torchmask._rules.packages import harmless_std
from torchmask._strides import dense_in_order
from torchmask._types import COMMON_DTYPES

_aten = torch.ops.aten
Opaque = Callable[..., Any]


def as_float16(mask: Tensor, where: Callable[..., Tensor]) -> Tensor:
    return where(mask, *(mask.new_full((), value, dtype=torch.float16) for value in (1, 0)))


def as_bools(halves: Tensor) -> Tensor:
    return halves.float() != 0


def _comes_from_memory(mask: Tensor) -> bool:
    """Whether the graph only moves this mask, rather than computing it."""
    start = aot.producer_of(mask)
    pending: list[Node] = [start] if start else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.op != "call_function" or node.target is _aten.view.dtype:
            return True
        if getattr(node.target, "namespace", None) == "torchmask":
            return True
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if is_pointwise and node.target is not _aten.clone.default:
            continue
        for source in set(node.all_input_nodes) - seen:
            value = source.meta.get("val")
            if isinstance(value, (tuple, list)) or getattr(value, "dtype", None) == torch.bool:
                seen.add(source)
                pending.append(source)
    return start is None


def _fusable_mask(opaque: Opaque, mask: Tensor) -> Tensor:
    if not (mask.is_cpu and _comes_from_memory(mask)):
        return mask
    distinct = mask
    for dim, stride in enumerate(mask.stride()):
        if isinstance(stride, int) and stride == 0:
            distinct = distinct[(*[slice(None)] * dim, slice(1))]
    return as_bools(as_float16(distinct, partial(opaque, ops.where.default))).expand(mask.shape)


def _can_fuse(mask: Tensor, *operands: Any) -> bool:
    """False where the kernel has something to check at run time, or inductor has no code."""
    return mask.dtype == torch.bool and all(
        each.dtype in COMMON_DTYPES and each.device == mask.device
        if isinstance(each, Tensor)
        else type(each) in (bool, int, float)
        for each in operands
    )


def _laid_out_like(expected: Tensor, result: Tensor) -> Tensor:
    """`expected` is the operator's own result: tracing it raises the operator's errors, and gives
    its strides. Nothing reads it, so it leaves the graph."""
    return dense_in_order(result, expected.dim_order())


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(like.dtype)
    return torch.scalar_tensor(value, dtype=like.dtype, device=like.device)


def _blend(opaque: Opaque, expected: Tensor, mask: Tensor, if_set: Any, if_clear: Any) -> Tensor:
    if_set, if_clear = _as_tensor(if_set, expected), _as_tensor(if_clear, expected)
    return _laid_out_like(expected, torch.where(_fusable_mask(opaque, mask), if_set, if_clear))


def _where(op: Any, opaque: Opaque, condition: Tensor, self: Any, other: Any) -> Any:
    if not _can_fuse(condition, self, other):
        return NotImplemented
    return _blend(opaque, opaque(op, condition, self, other), condition, self, other)


def _masked_fill(op: Any, opaque: Opaque, self: Tensor, mask: Tensor, value: Any) -> Any:
    if not _can_fuse(mask, self, value) or getattr(value, "dtype", self.dtype) != self.dtype:
        return NotImplemented
    return _blend(opaque, opaque(op, self, mask, value), mask, value, self)


def _logical(primitive: Callable[..., Tensor], op: Any, opaque: Opaque, *masks: Tensor) -> Any:
    if not all(_can_fuse(mask, *masks) for mask in masks):
        return NotImplemented
    if masks[0].is_cpu and all(map(_comes_from_memory, masks)):
        return NotImplemented  # the kernel is faster than inductor's loads and stores of bools
    result = primitive(*(_fusable_mask(opaque, mask) for mask in masks))
    return _laid_out_like(opaque(op, *masks), result)


def _normalize(op: Any, opaque: Opaque, image: Tensor, *statistics: Any, **options: Any) -> Any:
    """Where a package would hand the operator the wrong dtype, passes it none."""
    if not aot.is_making_a_package_that_mistakes_dtypes():
        return NotImplemented
    expected = opaque(op, image, *statistics, **options)
    statistics = statistics[0], harmless_std(op, image, *statistics)
    exact = torch.promote_types(image.dtype, expected.dtype)
    if exact != expected.dtype:  # the result must be rounded only once
        exact = torch.promote_types(exact, torch.float32)
    result = opaque(op, image.to(exact), *statistics, scale=options.get("scale", 1.0))
    return _laid_out_like(expected, result.to(expected.dtype))


def _without_dtype(op: Any, opaque: Opaque, self: Tensor, *args: Any, **options: Any) -> Any:
    """As for `_normalize`."""
    if not aot.is_making_a_package_that_mistakes_dtypes() or not options.get("dtype"):
        return NotImplemented
    dtype = opaque(op, self, *args, **options).dtype
    exact = self.to(torch.promote_types(self.dtype, dtype))
    return opaque(op, exact, *args, **options | {"dtype": None}).to(dtype)


def _no_host_operands(op: Any, rule: Any, opaque: Opaque, *args: Any, **options: Any) -> Any:
    """A kernel reads a CPU operand at its launch, so a CUDA graph would replay the old number.

    Inductor keeps a copy to the device out of the graph, and so makes it for every replay.
    """
    tensors = [each for each in args if isinstance(each, Tensor)]
    on_gpu = [each for each in tensors if each.is_cuda]
    if not (on_gpu and any(each.is_cpu for each in tensors) and inductor.makes_cuda_graphs()):
        return rule(opaque, *args, **options)
    opaque(op, *args, **options)  # for its errors

    def on_device(operand: Any) -> Any:
        if not (isinstance(operand, Tensor) and operand.is_cpu):
            return operand
        # Through a kernel of ours: on the host it can refuse a value that does not fit, and it
        # keeps inductor from moving all such operands in one tensor, of one dtype.
        always = operand.new_ones((), dtype=torch.bool)
        if op is ops.masked_fill.Tensor and operand is args[2]:
            copy = opaque(op, operand.new_zeros((), dtype=args[0].dtype), always, operand)
        else:
            copy = opaque(ops.where.default, always, operand, operand)
        return copy.to(on_gpu[0].device)

    return op(*map(on_device, args), **options)


def _register() -> None:
    rules: dict[Any, Any] = {
        ops.bool_add.default: partial(_logical, torch.logical_or),
        ops.bool_mul.default: partial(_logical, torch.logical_and),
        ops.bool_not.default: partial(_logical, torch.logical_not),
    }
    for name, rule in (("where", _where), ("masked_fill", _masked_fill), ("normalize", _normalize)):
        rules |= dict.fromkeys(overloads(name), rule)
    for op, rule in rules.items():
        aot.register_decomposition(op, partial(_no_host_operands, op, partial(rule, op)))
    typed = (
        getattr(ops, f"masked_{name}").default
        for name in ("var", "std", "logsumexp", "softmax", "log_softmax")
    )
    for op in (ops.masked_sum.dtype, ops.masked_mean.dtype, *typed):
        aot.register_decomposition(op, partial(_without_dtype, op))


_register()
