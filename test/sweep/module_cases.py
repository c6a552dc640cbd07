"""The cases of torch's module_db, in training and in evaluation."""

import cases
import torch
from opinfos import torchs_modules


def modules():
    return {each.name: each for each in torchs_modules()}


def _call(module, *args, **kwargs):
    return module(*args, **kwargs)


def _samples(info, training):
    torch.manual_seed(0)
    for each in info.module_inputs_func(info, "cpu", torch.float64, True, training)[:20]:
        made, given = each.constructor_input, each.forward_input
        if given is not None:
            module = info.module_cls(*made.args, **made.kwargs).double().train(training)
            yield cases.flat((module, *given.args), given.kwargs)


def cases_of(name, info):
    if info.is_lazy:  # verify's two copies would draw their weights at different times
        return
    for training in (True, False):
        label = f"{name} in {'training' if training else 'evaluation'}"
        chance = cases.chance_for(label)
        samples = cases.distinct(list(_samples(info, training)), chance, 1)
        yield from cases.cases_of(label, _call, samples, chance)
