"""What a traced call dispatches, and which memory that writes to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchmask._compat.faults import errors_as_faults
from torchmask._compat.runtime.dispatch import named_arguments

Memory = int


def memory_of(tensor: Tensor) -> Memory:
    """The same for all views of a tensor, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata


def addresses_of(tensor: Tensor) -> tuple[int, int]:
    """Its first byte, and the one after its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def version_of(tensor: Tensor) -> int:
    return tensor._version


class Dispatched(NamedTuple):
    op: Any
    arguments: dict[str, Any]  # by the schema's names


def _written_by(op: Any, args: Any, options: dict[str, Any]) -> list[Any]:
    schema = getattr(op, "_schema", None)
    if schema is None:
        return [args, options]
    if not (schema.is_mutable or "_norm" in schema.name):  # torch knows of a norm's statistics
        return []
    info: Any = torch._C._SchemaInfo(schema)
    given = named_arguments(op, args, options)
    info.add_argument_values({k: v for k, v in given.items() if isinstance(v, bool)})
    return [value for name, value in given.items() if info.is_mutable(name)]


class WatchingWrites(TorchDispatchMode):
    """Version counters would miss `.data`, and the running statistics of a batch norm."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tensor] = []
        self.calls: list[Dispatched] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", None) == "prim":  # as for a device, where an error aborts
            return func(*args, **kwargs)
        with errors_as_faults():
            changed = tree_leaves(_written_by(func, args, kwargs))
            self.written += [each for each in changed if isinstance(each, Tensor)]
            if hasattr(func, "_schema"):
                self.calls.append(Dispatched(func, named_arguments(func, args, kwargs)))
        return func(*args, **kwargs)
