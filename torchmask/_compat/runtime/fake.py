"""Fake tensors."""

from typing import Any

import torch
from torch import Tensor


def new_dynamic_size(most: int | torch.SymInt) -> Any:
    """A size that depends on data, for use in a fake kernel.

    The public call breaks the graph unless the user passes fullgraph=True or sets a flag.
    """
    context = torch.library.get_ctx()
    bound = most if isinstance(most, int) else None
    if bound == 0:
        return 0
    shape_env = getattr(context, "_shape_env", None)
    allocate = getattr(torch._library.fake_impl, "allocate_size", None)
    if shape_env is None or allocate is None:
        return context.new_dynamic_size(max=bound)
    return allocate(shape_env, 0, bound)


def is_plain_example(value: Any) -> bool:
    """Whether a traced value stands for a dense tensor that is no subclass or wrapper."""
    is_fake = type(value) is torch._subclasses.FakeTensor
    return is_fake and value.layout == torch.strided and not value.is_nested


def share_storage(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def placed_like(tensor: Tensor) -> Tensor:
    """New memory with the same strides and offset, which a decomposition may read."""
    if isinstance(offset := tensor.storage_offset(), int) and offset == 0:
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = offset + 1 + sum(size * stride for size, stride in steps)
    return tensor.new_empty(reach).as_strided(tensor.shape, tensor.stride(), offset)


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def real_tensors() -> Any:
    """A block in which operators compute, though tracing is under way."""
    return torch.utils._python_dispatch._disable_current_modes()
