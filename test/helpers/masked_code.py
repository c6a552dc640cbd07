"""Holds torchmask.compile against eager code, on a body with the arguments of programs.py."""

import comparison
import programs
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

import torchmask

COUNTS = (3, 2, 1, 0, "all")
COUNTING_ON_THE_HOST = {"aten::nonzero", "aten::masked_select", "torchmask::_pack_dynamic"}


def function_of(body):
    return programs.function_of(
        f"def program(x, y, w, i, m, k, e):\n    {body}".replace("; ", "\n    ")
    )


def arguments(count=3, **options):
    return programs.draw_arguments(torch.default_generator, count, **options)


def assert_like_eager(body, counts=COUNTS, trains=True, backend="aot_eager", **options):
    """Values, mutated inputs, gradients and errors. Returns whether it was one static graph."""
    function = function_of(body)
    if backend == "inductor":  # as verify does, so that one compilation serves both
        options["options"] = {"fallback_random": True}
    verifier = torchmask.verify(function, backend=backend, **options)
    counters.clear()
    verifier(*arguments(counts[0], trains=trains))
    for index, count in enumerate(counts[1:]):
        comparison.shared_error(verifier, arguments(count, poisoned=index == 0, trains=trains))
    if counters["stats"]["unique_graphs"] != 1 or counters["graph_break"]:
        return False
    compiled = torchmask.compile(function, backend=backend, **options)
    inputs = arguments(counts[0], trains=trains)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outputs = [*tree_leaves(compiled(*inputs)), *inputs]
        if trains:
            sum(each.sum() for each in outputs if each.requires_grad).backward()
    return not {each.name for each in profile.events()} & COUNTING_ON_THE_HOST
