"""Holds torchmask.compile against eager code, on a body with the arguments of programs.py."""

import programs
import torch
from torch._dynamo.utils import counters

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
    compiled = torchmask.compile(function, backend=backend, **options)
    counters.clear()
    for index, count in enumerate(counts):
        inputs = arguments(count, poisoned=index == 1)
        expected = programs.outcome(function, inputs, trains)
        assert index or not isinstance(expected, Exception), expected
        problem = programs.disagreement(programs.outcome(compiled, inputs, trains), expected)
        assert problem is None, f"with {count} selected: {problem}"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        programs.observe(compiled, arguments(counts[0]), trains)
    names = {each.name for each in profile.events()}
    is_one_graph = counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    return is_one_graph and not names & COUNTING_ON_THE_HOST
