"""Ways to make a selection, which between them have every kind of layout that a rule produces."""

from collections.abc import Callable
from typing import NamedTuple

import torch

ROOM = 3000  # for the elements of a result


class Way(NamedTuple):
    select: Callable  # from a source whose first dimension is that of the mask
    count_for: Callable  # how many positions give this length, or None if no number does


def _other(x):
    """Floats are scaled, since torch leaves the order of ties open."""
    return x.flip(0) * 0.97 if x.is_floating_point() else x.flip(0)


def _interleaved(x, m):
    return torch.stack([x[m], _other(x)[m]], 1).flatten(0, 1)


WAYS = {
    "plain": Way(lambda x, m: x[m], lambda n: n),
    "tail": Way(lambda x, m: x[m][1:], lambda n: n + 1),
    "flipped": Way(lambda x, m: x[m].flip(0), lambda n: n),
    "sorted": Way(lambda x, m: x[m].sort(dim=0, stable=True).values, lambda n: n),
    "joined": Way(
        lambda x, m: torch.cat([x[m], _other(x)[m]]), lambda n: None if n % 2 else n // 2
    ),
    "strided": Way(lambda x, m: x[m][::2], lambda n: 2 * n - 1),
    "interleaved": Way(_interleaved, lambda n: None if n % 2 else n // 2),
    "prefixed": Way(lambda x, m: torch.cat([_other(x)[:1], x[m]]), lambda n: n - 1 or None),
    "head": Way(lambda x, m: x[m][:-1], lambda n: n + 1),
}


def ways_from(start, length):
    """The names of those that can give this length, in rotation."""
    names = [*WAYS, *WAYS][start % len(WAYS) :][: len(WAYS)]
    return [name for name in names if WAYS[name].count_for(length)]


def masks(size, some, generator):
    return [torch.randperm(size, generator=generator) < n for n in (some, 0, 1, 2, size)]


def source_like(tensor, dim, size):
    """`size` slices of `tensor` along `dim`, which comes first. Floats that repeat are scaled, so
    that they do not tie."""
    slices, positions = tensor.detach().movedim(dim, 0), torch.arange(size)
    source = slices[positions % len(slices)]
    if source.is_floating_point():
        scale = 0.93 ** (positions // len(slices)).to(source.dtype)
        source = source * scale.view(-1, *[1] * (source.dim() - 1))
    return source.requires_grad_(tensor.requires_grad)


def at_each_position(result):
    """A result of fixed shape that shows every element of `result`, and how many there are."""
    if not isinstance(result, torch.Tensor):
        return result
    if result.dim() == 0:
        return result.clone()
    return torch.cat([result.reshape(-1), result.new_ones(ROOM)])[:ROOM]
