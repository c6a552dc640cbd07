"""Turns a call with sample arguments into programs that hand it a selection, in each position."""

import itertools
import random
import zlib
from collections.abc import Callable
from typing import NamedTuple

import layouts
import torch
from settings import SETTINGS
from torch.utils._pytree import tree_flatten, tree_unflatten

LARGEST = 400


class Case(NamedTuple):
    name: str
    program: Callable
    calls: list
    setting: str = "plain"
    length_of: Callable | None = None  # the selection that a mask gives


def flat(args, kwargs):
    """A sample: its arguments, with the structure that they came in."""
    return tree_flatten((tuple(args), kwargs))


def can_be_selected(value):
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.is_cpu
        and value.dim() > 0
        and 1 < value.numel() <= LARGEST
    )


def distinct(samples, chance, most):
    """Samples that differ only in their sizes would take the same way through the compiler."""
    usable, found = [each for each in samples if any(map(can_be_selected, each[0]))], {}
    for leaves, structure in chance.sample(usable, len(usable)):
        kinds = [x.dim() if isinstance(x, torch.Tensor) else repr(x) for x in leaves]
        found.setdefault((str(kinds), str(structure)), (leaves, structure))
    return list(found.values())[:most]


class Slot:
    def __init__(self, index):
        self.index = index


# Tracing torch's own functions for trees would take a quarter of the time.


def _filled(template, given):
    if type(template) in (list, tuple):
        return type(template)([_filled(each, given) for each in template])
    if type(template) is dict:
        return {name: _filled(each, given) for name, each in template.items()}
    return given[template.index] if type(template) is Slot else template


def shown(result):
    if isinstance(result, (list, tuple)):
        return [each for part in result for each in shown(part)]
    return [layouts.at_each_position(result)]


def _program(operator, leaves, structure, selected, dim):
    """`selected` maps a position to its way of selecting."""
    kinds = torch.Tensor, torch.nn.Module
    positions = [index for index, each in enumerate(leaves) if isinstance(each, kinds)]
    slots = [Slot(positions.index(at)) if at in positions else x for at, x in enumerate(leaves)]
    args, kwargs = tree_unflatten(slots, structure)

    def program(mask, *tensors):
        given = []
        for position, tensor in zip(positions, tensors, strict=True):
            if position in selected:
                tensor = selected[position](tensor, mask)
                tensor = tensor.movedim(0, dim) if dim else tensor
            given.append(tensor)
        return shown(operator(*_filled(args, given), **_filled(kwargs, given)))

    return program, positions


def _reversed(select):
    return lambda x, m: select(x, m).flip(0)


def chance_for(name):
    return random.Random(zlib.crc32(name.encode()))


def cases_of(name, operator, samples, chance, never_selected=None, only_the_sample=False):
    """The ways of selecting and the settings come in rotation."""
    seed = zlib.crc32(name.encode())
    generator, turns = torch.Generator().manual_seed(seed), itertools.count(seed)
    for number, (leaves, structure) in enumerate(samples):
        candidates = [
            at for at, x in enumerate(leaves) if can_be_selected(x) and at != never_selected
        ]
        alike = [each for each in candidates if leaves[each].shape == leaves[candidates[0]].shape]
        for chosen in [*([each] for each in candidates), *[alike][: len(alike) > 1]]:
            shape, turn = leaves[chosen[0]].shape, next(turns)
            dim = chance.choice([each for each, size in enumerate(shape) if size > 1])
            way, setting = (
                layouts.ways_from(turn, shape[dim])[0],
                list(SETTINGS)[turn % len(SETTINGS)],
            )
            select, count_for = layouts.WAYS[way]
            # Selections that meet have one length, but not one layout.
            selected = {x: _reversed(select) if n % 2 else select for n, x in enumerate(chosen)}
            program, positions = _program(operator, leaves, structure, selected, dim)
            some = count_for(shape[dim])
            tensors = [
                layouts.source_like(leaves[x], dim, some + 2) if x in chosen else leaves[x]
                for x in positions
            ]
            calls = [(mask, *tensors) for mask in layouts.masks(some + 2, some, generator)]
            yield Case(
                f"{name}, sample {number}, {way} along {dim} at {chosen}",
                program,
                calls[:1] if only_the_sample else calls,
                setting,
                lambda mask, select=select: len(select(mask.float(), mask)),
            )
