"""Which memory a traced call writes to."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchmask._compat.dynamo import named_arguments

Memory = int


def memory_of(tensor: Tensor) -> Memory:
    """The same for all views of a tensor, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    return tensor._version


class WatchingWrites(TorchDispatchMode):
    """Version counters would miss the running statistics of a batch norm."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        if schema is not None and (schema.is_mutable or "_norm" in schema.name):
            info: Any = torch._C._SchemaInfo(schema)
            given = named_arguments(func, args, kwargs)
            info.add_argument_values({k: v for k, v in given.items() if isinstance(v, bool)})
            changed = tree_leaves([value for name, value in given.items() if info.is_mutable(name)])
            self.written += [each for each in changed if isinstance(each, Tensor)]
        return func(*args, **kwargs)
