"""The cases of torch's op_db: each operator, its in-place and out= forms, and its bad inputs."""

import itertools
from unittest import mock

import cases
import torch
from opinfos import torchs_module
from torch.utils._pytree import tree_map

SAMPLES = 3
# In eager code these crash the process on sizes that do not fit, so they get only ones that do.
TRUST_THEIR_SIZES = ("native_batch_norm", "_batch_norm_with_update", "embedding_bag", "_attention")
# A selection in this position would not be, and then the result is not defined.
MUST_BE_SORTED = {"searchsorted": 0, "bucketize": 1}
LEFT_OUT = {
    "empty": "its result is not defined",
    "jiterator": "it needs a GPU",
    "pca_lowrank": "a source repeats its rows, and then the gradient is not defined",
}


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


def _flat(sample):
    return cases.flat((sample.input, *sample.args), sample.kwargs)


def _samples(info, may_train=True):
    supported = info.supported_dtypes("cpu")
    dtypes = torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool
    dtype = next((each for each in dtypes if each in supported), None)
    if dtype is None:
        return []
    trains = may_train and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    trains = trains and (dtype.is_floating_point or dtype.is_complex)
    torch.manual_seed(0)
    return list(itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=trains), 40))


def _traceable(operator):
    """Dynamo does not look into torch's own test code."""
    is_a_wrapper = (getattr(operator, "__module__", None) or "").startswith("torch.testing")
    return torch.compiler.allow_in_graph(operator) if is_a_wrapper else operator


def _cases(name, info, operator, samples, most, only_the_sample=False):
    chance = cases.chance_for(name)
    only_the_sample |= any(each in name for each in TRUST_THEIR_SIZES)
    chosen = cases.distinct(list(map(_flat, samples)), chance, most)
    sorted_at = MUST_BE_SORTED.get(info.name)
    return cases.cases_of(name, operator, chosen, chance, sorted_at, only_the_sample)


def cases_of(name, info):
    return _cases(name, info, _traceable(info.op), _samples(info), SAMPLES)


def in_place_cases_of(name, info):
    if info.inplace_variant is None:
        return ()
    write = _traceable(info.inplace_variant)

    def operator(first, *args, **kwargs):
        write(first := first.clone(), *args, **kwargs)
        return first

    samples = _samples(info, info.supports_inplace_autograd)
    return _cases(
        f"{name} in place", info, operator, [x for x in samples if not x.broadcasts_input], 1
    )


def out_cases_of(name, info):
    if not info.supports_out:
        return ()
    compute = _traceable(info.op)

    def operator(*args, **kwargs):
        out = tree_map(torch.zeros_like, compute(*args, **kwargs))
        out = tuple(out) if isinstance(out, tuple) else out
        compute(*args, **kwargs, out=out)
        return out

    return _cases(f"{name} with out", info, operator, _samples(info, may_train=False), 1)


def error_cases_of(name, info):
    if info.error_inputs_func is None:
        return ()
    torch.manual_seed(0)
    samples = [each.sample_input for each in info.error_inputs("cpu")]
    return _cases(f"{name} in error", info, _traceable(info.op), samples, SAMPLES, True)


KINDS = {
    "op_db": cases_of,
    "in_place": in_place_cases_of,
    "out": out_cases_of,
    "errors": error_cases_of,
}
