"""Holds torchmask.compile(static=True, mode="reduce-overhead") on CUDA against eager CPU code."""

import re

import torch
from support import assert_close, no_sync
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_container
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

import torchmask

_WORK = re.compile(r"torch\.ops\.|\.run\(|cpp_fused|extern_kernels|\.copy_\(|\.item\(|aten\.")


def recorded_graphs():
    """How many so far, plus one for each earlier call of this."""
    manager = get_container(torch.cuda.current_device()).tree_manager
    return manager.new_graph_id().id if manager else 0


def work_outside_graphs(sources):
    """Inductor leaves what it cannot capture in the wrapper's `call`, and logs no skip for it."""
    wrappers = [re.search(r"def call\(.*?\n\S", each, re.DOTALL)[0] for each in sources]
    lines = [line.partition("#")[0].strip() for each in wrappers for line in each.splitlines()]
    return [line for line in lines if _WORK.search(line) and not line.startswith("assert_")]


def _tensors(results):
    return [each for each in tree_leaves(results) if each is not None]


def observe(function, arguments, device, syncs=False):
    """The results, the arguments afterwards, and the gradients of a weighted sum of the results."""
    given = [x.detach().to(device, copy=True).requires_grad_(x.requires_grad) for x in arguments]
    with no_sync(device, unless=syncs):
        results = _tensors(function(*given))
        weighted = [
            (each * torch.arange(each.numel(), device=device).cos().view(each.shape)).sum()
            for each in results
            if each.requires_grad
        ]
        leaves = [each for each in given if each.requires_grad]
        gradients = (
            torch.autograd.grad(sum(weighted), leaves, materialize_grads=True) if weighted else ()
        )
    return [each.detach().cpu() for each in (*results, *given, *gradients)], bool(weighted)


def assert_replays(function, calls, tolerance=None, may_sync=False, **options):
    """Forward and backward are each one whole CUDA graph, whose replays follow all of `calls`.
    Returns inductor's code."""
    counters.clear()
    torch.compiler.reset()
    if "options" in options:  # torch takes either those or a mode
        options["options"]["triton.cudagraphs"] = True
    mode = None if "options" in options else "reduce-overhead"
    compiled = torchmask.compile(function, static=True, mode=mode, **options)

    def compare(arguments, syncs=may_sync):
        torch.compiler.cudagraph_mark_step_begin()
        actual, trains = observe(compiled, arguments, "cuda", syncs)
        assert_close(actual, observe(function, arguments, "cpu")[0], rtol=tolerance, atol=tolerance)
        return trains

    # The first call compiles and the second records, both of which may wait for the device.
    _, sources = run_and_get_code(lambda: [compare(calls[0], syncs=True) for _ in range(2)])
    halves = max(1 + compare(arguments) for arguments in [*calls[1:], calls[0]])
    assert not (outside := work_outside_graphs(sources)), outside
    graphs, skips = recorded_graphs(), counters["inductor"]["cudagraph_skips"]
    assert (graphs, skips) == (halves, 0), f"{graphs} graphs, and {skips} skipped"
    return sources
