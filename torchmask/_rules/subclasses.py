"""DTensor's sharding rules, and a clear error for jagged tensors. Both wait for their module."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmask._compat.features import Feature
from torchmask._compat.frontends import subclasses
from torchmask._compat.hooks import when_imported
from torchmask._library import ops, overloads, with_writers
from torchmask._rules import sharding


def _pointwise_shardings(*args: Any) -> list[Any]:
    """Any dimension of the result may be sharded. An operand that broadcasts along it is whole."""
    from torch.distributed.tensor import Replicate, Shard

    shapes = [getattr(each, "shape", None) for each in args]
    result = torch.broadcast_shapes(*(shape for shape in shapes if shape is not None))
    shardings = [([Replicate()], [None if shape is None else Replicate() for shape in shapes])]
    for dim in range(-len(result), 0):
        inputs: list[Any] = [
            None
            if shape is None
            else Shard(dim + len(shape))
            if -dim <= len(shape) and shape[dim] == result[dim]
            else Replicate()
            for shape in shapes
        ]
        shardings.append(([Shard(dim + len(result))], inputs))  # type: ignore[list-item]
    return shardings


def _normalize_shardings(image: Any, mean: Any, std: Any, **options: Any) -> list[Any]:
    """Every rank has all of `std`, so that a zero in it raises on all of them and none hangs."""
    from torch.distributed.tensor import Replicate, Shard

    statistics = [Replicate() if hasattr(each, "shape") else None for each in (mean, std)]
    dims = [dim for dim in range(image.ndim) if dim != image.ndim - 3]
    return [([each], [each, *statistics]) for each in (Replicate(), *map(Shard, dims))]


def _where_with_number(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    """DTensor caches a result's dtype without regard to the kind of a number."""
    condition, *branches = args
    dtype = torch.result_type(
        *(
            torch.empty([1][: each.dim()], dtype=each.dtype) if isinstance(each, Tensor) else each
            for each in branches
        )
    )
    blank = torch.zeros((), dtype=dtype, device=condition.device)
    always = torch.ones_like(blank, dtype=torch.bool)
    tensors = (
        each if isinstance(each, Tensor) else ops.where.ScalarSelf(always, each, blank)
        for each in branches
    )
    return ops.where.default(condition, *tensors)


def _in_place(functional: Any, cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> None:
    """DTensor has no way to shard an operator that returns nothing."""
    args[0].copy_(functional(*args, **kwargs))


def _register_dtensor(module: Any) -> None:
    from torch.distributed.tensor.experimental import register_sharding

    register = torch.library.register_torch_dispatch
    for name in ("masked_fill", "bool_add", "bool_mul", "bool_not", "_ties"):
        register_sharding(overloads(name))(_pointwise_shardings)
    register_sharding(ops.where.default)(_pointwise_shardings)
    register_sharding(overloads("normalize"))(_normalize_shardings)
    for op in (ops.where.ScalarSelf, ops.where.ScalarOther, ops.where.Scalar):
        register(op, module.DTensor, _where_with_number)
    sharding.register(module.DTensor)
    for name in ("masked_fill", "masked_scatter", "unpack", "normalize"):
        for op, writer in with_writers(name):
            register(writer, module.DTensor, partial(_in_place, op))


def _refuse_jagged(cls: type, op: Any, *_: Any) -> None:
    """The shim says the same, but inference mode goes past it."""
    raise RuntimeError(
        f"{op.overloadpacket.__name__}: nested tensors are not supported; "
        "convert to a dense, unquantized tensor first"
    )


def _register_jagged(cls: type) -> None:
    for name in subclasses.operator_names("torchmask::"):
        torch.library.register_torch_dispatch(name, cls, _refuse_jagged)


when_imported("torch.distributed.tensor", Feature.DTENSOR, _register_dtensor)
subclasses.when_jagged_tensors_exist(_register_jagged)
