"""Accepts what PyTorch's own functions do, but the dispatcher does not: NumPy scalars, mostly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmask._types import Dims

_ACCEPTED = (float, int, Tensor, complex)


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
    return dim if dim is None or isinstance(dim, Sequence) else [dim]
