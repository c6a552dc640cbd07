"""Takes the index of `x[index]` apart."""

from typing import Any

import torch
from torch.fx import Node

from torchmask._compat.dynamo.fx_nodes import example_of


def _is_number(part: Any) -> bool:
    return type(example_of(part)) in (int, torch.SymInt)


def _is_basic(part: Any) -> bool:
    if isinstance(part, slice):
        return all(x is None or _is_number(x) for x in (part.start, part.stop, part.step))
    return part is None or part is ... or _is_number(part)


def parts_by_dim(index: Any, rank: int) -> list[tuple[Any, int | None]] | None:
    """For numbers and slices alone: each with its dimension, and a None with None."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(map(_is_basic, parts)) or parts.count(...) > 1:
        return None
    given = sum(each is not None and each is not ... for each in parts)
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (rank - given)
    dims = iter(range(rank))
    return [(each, None if each is None else next(dims)) for each in parts]


def lone_mask_in(index: Any) -> tuple[Node, int] | None:
    """The bool mask of `x[mask]` or `x[:, mask]`, and its first dimension."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, each in enumerate(parts) if each != slice(None)), 0)
    is_a_mask = bool(parts) and getattr(example_of(parts[at]), "dtype", None) == torch.bool
    is_alone = all(each in (slice(None), ...) for each in parts[at + 1 :])
    return (parts[at], at) if is_a_mask and is_alone else None
