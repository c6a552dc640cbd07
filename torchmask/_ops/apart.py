"""Checks that an input which a program writes shares no memory with another.

The program computes on values, so the write would not show in the other, as it does in eager code.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmask._compat.runtime import dispatch
from torchmask._compat.runtime.writes import addresses_of

# Stored programs hold this schema.
_library = torch.library.Library("torchmask_export", "DEF")
_library.define("are_apart(Tensor written, Tensor[] others) -> Tensor")
ARE_APART = torch.ops.torchmask_export.are_apart.default


def _address_of_each(tensor: Tensor) -> Tensor:
    first, last = addresses_of(tensor)
    every = torch.arange(first, last, tensor.itemsize, device="cpu")
    return every.as_strided(tensor.shape, tensor.stride())


def _meet(a: Tensor, b: Tensor) -> bool:
    """Two columns of one matrix do not."""
    starts, ends = zip(addresses_of(a), addresses_of(b), strict=True)
    if a.device != b.device or max(starts) >= min(ends):
        return False
    return a.itemsize != b.itemsize or bool(torch.isin(*map(_address_of_each, (a, b))).any())


def _are_apart(written: Tensor, others: Sequence[Tensor]) -> Tensor:
    return written.new_full((), not any(_meet(written, x) for x in others), dtype=torch.bool)


def always_apart(written: Tensor, others: Sequence[Any]) -> Tensor:
    return torch.ones((), dtype=torch.bool, device=written.device)


_library.impl("are_apart", _are_apart, "CompositeExplicitAutograd")
torch.library.register_fake(ARE_APART, always_apart, lib=_library)


def check_apart(written: Tensor, others: list[Tensor]) -> None:
    if others:
        message = "torchmask: an input that is written shares memory with another"
        dispatch.assert_on_device(ARE_APART(written, others), message)
