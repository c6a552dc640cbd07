"""Programs that hand a selection to each operator of torch's op_db, in each tensor position."""

import itertools
import random
import zlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import layouts
import torch
from opinfos import torchs_module
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

SAMPLES, LARGEST = 3, 300
# In eager code these crash the process on sizes that do not fit, so they get only ones that do.
TRUST_THEIR_SIZES = ("native_batch_norm", "_batch_norm_with_update", "embedding_bag", "_attention")
# A selection in this position would not be, and then the result is not defined.
MUST_BE_SORTED = {"searchsorted": 0, "bucketize": 1}
LEFT_OUT = {
    "empty": "its result is not defined",
    "jiterator": "it needs a GPU",
    "pca_lowrank": "a source repeats its rows, and then the gradient is not defined",
}


class Case(NamedTuple):
    name: str
    program: Callable
    calls: list


def operators():
    return {
        each.full_name: each
        for each in torchs_module().op_db
        if not (each.has_nondeterministic_output or any(x in each.name for x in LEFT_OUT))
    }


def without_seeding():
    """op_db seeds its random operators, which a graph would not replay. verify seeds both runs."""
    return mock.patch.object(
        torchs_module(),
        "wrapper_set_seed",
        lambda operator, *args, **kwargs: operator(*args, **kwargs),
    )


def _can_be_selected(value):
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.dim() > 0
        and 1 < value.numel() <= LARGEST
    )


def _samples(info, chance):
    """Each as its flat arguments, with the structure that they came in."""
    supported = info.supported_dtypes("cpu")
    dtypes = torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool
    dtype = next((each for each in dtypes if each in supported), None)
    if dtype is None:
        return []
    trains = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    trains = trains and (dtype.is_floating_point or dtype.is_complex)
    torch.manual_seed(0)
    samples = itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=trains), 40)
    flat = [tree_flatten(((each.input, *each.args), each.kwargs)) for each in samples]
    usable = [each for each in flat if any(map(_can_be_selected, each[0]))]
    # Samples that differ only in their sizes would take the same way through the compiler.
    distinct = {}
    for leaves, structure in chance.sample(usable, len(usable)):
        kinds = [x.dim() if isinstance(x, torch.Tensor) else repr(x) for x in leaves]
        distinct.setdefault((str(kinds), str(structure)), (leaves, structure))
    return list(distinct.values())[:SAMPLES]


def _program(operator, leaves, structure, selected, dim):
    """`selected` maps a position to its way of selecting."""
    positions = [index for index, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    constants = [None if index in positions else each for index, each in enumerate(leaves)]
    operator = torch.compiler.allow_in_graph(operator) if _is_a_wrapper(operator) else operator

    def program(mask, *tensors):
        given = list(constants)
        for position, tensor in zip(positions, tensors, strict=True):
            if position in selected:
                tensor = selected[position](tensor, mask)
                tensor = tensor.movedim(0, dim) if dim else tensor
            given[position] = tensor
        args, kwargs = tree_unflatten(given, structure)
        return [layouts.at_each_position(each) for each in tree_leaves(operator(*args, **kwargs))]

    return program, positions


def _is_a_wrapper(operator):
    """Dynamo does not look into torch's own test code."""
    return (getattr(operator, "__module__", None) or "").startswith("torch.testing")


def _reversed(select):
    return lambda x, m: select(x, m).flip(0)


def cases_of(name, info):
    seed = zlib.crc32(name.encode())
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    turns = itertools.count(seed)
    for number, (leaves, structure) in enumerate(_samples(info, chance)):
        candidates = [index for index, each in enumerate(leaves) if _can_be_selected(each)]
        if name in MUST_BE_SORTED:
            candidates = [each for each in candidates if each != MUST_BE_SORTED[name]]
        alike = [each for each in candidates if leaves[each].shape == leaves[candidates[0]].shape]
        for chosen in [*([each] for each in candidates), *[alike][: len(alike) > 1]]:
            shape = leaves[chosen[0]].shape
            dim = chance.choice([each for each, size in enumerate(shape) if size > 1])
            way = layouts.ways_from(next(turns), shape[dim])[0]
            select, count_for = layouts.WAYS[way]
            # Selections that meet have one length, but not one layout.
            selected = {x: _reversed(select) if n % 2 else select for n, x in enumerate(chosen)}
            program, positions = _program(info.op, leaves, structure, selected, dim)
            some = count_for(shape[dim])
            tensors = [
                layouts.source_like(leaves[x], dim, some + 2) if x in chosen else leaves[x]
                for x in positions
            ]
            calls = [(mask, *tensors) for mask in layouts.masks(some + 2, some, generator)]
            calls = calls[:1] if any(each in name for each in TRUST_THEIR_SIZES) else calls
            label = f"{name}, sample {number}, {way} along {dim} at {chosen}"
            yield Case(label, program, calls)
