"""Scratch memory stays near one bit for each mask element."""

import itertools

import pytest
import torch
from support import outputs
from torch.profiler import ProfilerActivity, profile

import torchmask as tm

SHAPE = (4, 512, 1024)
MASKS = {"full": SHAPE, "rows": (4, 512, 1), "attention": (4, 1, 1024)}
# For tile counts and partial results. The bits of an expanded mask would take twice as much.
ALLOWANCE = 128 * 1024

CALLS = {
    "masked_select": lambda x, y, m: tm.masked_select(x, m),
    "masked_scatter": lambda x, y, m: tm.masked_scatter(x, m, y),
    "masked_scatter, transposed": lambda x, y, m: tm.masked_scatter(x.mT, m.mT, y),
    "masked_scatter_": lambda x, y, m: tm.masked_scatter_(x, m, y),
    "masked_fill": lambda x, y, m: tm.masked_fill(x, m, 1),
    "masked_fill_": lambda x, y, m: tm.masked_fill_(x, m, y[0, 0, 0]),
    "where": lambda x, y, m: tm.where(m, x, y),
    "where, promoting": lambda x, y, m: tm.where(m, x, y.view(torch.int32)),
    "pack": lambda x, y, m: tm.pack(x, m.expand(SHAPE), 2048, check="none"),
    "unpack_": lambda x, y, m: tm.unpack_(x, m.expand(SHAPE), y.flatten(), accumulate=True),
    "mask_indices": lambda x, y, m: tm.mask_indices(m.expand(SHAPE), 10, check="none"),
    "bool_sum": lambda x, y, m: tm.bool_sum(m.expand(SHAPE)),
    "masked_sum": lambda x, y, m: tm.masked_sum(x, m),
    "masked_amax": lambda x, y, m: tm.masked_amax(x, m, 2),
    "normalize": lambda x, y, m: tm.normalize(x, [0], [2], dtype=torch.half),
    "normalize_": lambda x, y, m: tm.normalize_(x, [0], [2]),
}


def with_peak_bytes(function, device):
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
        return function(), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        result = function()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return result, max(itertools.accumulate(changes, initial=0))


def scratch_bytes(call, device, mask_shape):
    x, y = torch.ones(2, *SHAPE, device=device)
    mask = torch.rand(mask_shape, device=device) < 0.5
    result, peak = with_peak_bytes(lambda: call(x, y, mask), device)
    return peak - sum(each.nbytes for each in outputs(result) if each is not x)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", CALLS)
def test_scratch_is_bounded(device, name, mask):
    limit = torch.Size(MASKS[mask]).numel() // 8 + ALLOWANCE
    assert 0 <= scratch_bytes(CALLS[name], device, MASKS[mask]) <= limit


def test_the_measurement_sees_a_temporary(device):
    """A source that is not contiguous is copied, which is allowed and must show."""
    copied = scratch_bytes(lambda x, y, m: tm.masked_scatter_(x, m, y.mT), device, SHAPE)
    assert copied >= 4 * torch.Size(SHAPE).numel()
