"""Accepts what PyTorch's own functions do, but the dispatcher does not.

That is NumPy scalars, and what stands for a number under `torch.jit.trace` and `torch.fx`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from torchmask._compat.frontends import jit
from torchmask._types import Dims

_ACCEPTED = (float, int, type(None), Tensor, complex, Proxy)


def number(value: Any) -> Any:
    return value if isinstance(value, _ACCEPTED) or not hasattr(value, "item") else value.item()


def number_or_tensor(value: Any) -> Any:
    if isinstance(value, bool):
        return True if value else False  # noqa: SIM210  (inductor cannot pass a symbolic bool)
    if isinstance(value, _ACCEPTED) or not hasattr(value, "item"):
        return value
    # While it is traced, a NumPy scalar is data.
    return torch.as_tensor(value) if torch.compiler.is_dynamo_compiling() else value.item()


def dim_list(dim: Dims) -> Sequence[int] | None:
    """In a list, a symbolic or NumPy int is taken at its value."""
    if isinstance(dim, int):
        return [dim]
    return dim if dim is None or isinstance(dim, (Sequence, Proxy)) else [dim]


def as_fx_call(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Puts the call itself into an fx graph: a proxy may turn out to be a tensor or a number."""
    return Proxy.__torch_function__(function, (Proxy,), args, options)


def traceable(op: Any) -> Any:
    """`op`, or under `torch.jit.trace` a form of it whose numbers follow the inputs.

    There a size is a 0-dim tensor, and the tracer would record the int that it converts to.
    """
    return functools.partial(jit.call_with_traced_numbers, op) if torch.jit.is_tracing() else op
