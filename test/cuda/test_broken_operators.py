"""Each check of capture and streams passes a sound operator, and fails its broken twin."""

import pytest
import torch
from catalogue import inputs
from stream_checks import assert_ordered_on_current_stream, assert_replays_match
from support import python

import torchmask as tm

pytestmark = pytest.mark.cuda


def stock(x, y, mask):
    return torch.where(mask, x, y) * mask.sum()


def sound(x, y, mask):
    return tm.where(mask, x, y) * tm.bool_sum(mask)


def waits_for_the_count(x, y, mask):
    return tm.where(mask, x, y) * tm.bool_sum(mask).item()


def counts_on_the_default_stream(x, y, mask):
    with torch.cuda.stream(torch.cuda.default_stream()):
        count = tm.bool_sum(mask)
    return tm.where(mask, x, y) * count


@pytest.mark.parametrize("check", [assert_replays_match, assert_ordered_on_current_stream])
def test_the_sound_operator_passes(check):
    check(sound, stock, inputs)


def test_a_host_sync_during_capture_fails():
    """In a process of its own, since torch does not recover from a failed capture."""
    code = (
        "from test_broken_operators import *\n"
        "assert_replays_match(waits_for_the_count, stock, inputs)"
    )
    done = python("-c", code)
    assert done.returncode == 1
    assert "operation not permitted when stream is capturing" in done.stderr, done.stderr


def test_a_host_sync_outside_a_capture_fails_too():
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        assert_ordered_on_current_stream(waits_for_the_count, stock, inputs)


@pytest.mark.parametrize("check", [assert_replays_match, assert_ordered_on_current_stream])
def test_a_launch_on_the_wrong_stream_fails(check):
    with pytest.raises(AssertionError, match="not close"):
        check(counts_on_the_default_stream, stock, inputs)


def test_a_host_value_baked_into_a_replay_fails():
    on_host = torch.tensor(0.0)

    def new_inputs():
        on_host.add_(1)
        return inputs()

    def fill(library):
        return lambda x, y, mask: library.masked_fill(x, mask, on_host)

    with pytest.raises(AssertionError, match="not close"):
        assert_replays_match(fill(tm), fill(torch), new_inputs)


def test_capture_runs_nothing():
    x, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    mask = torch.tensor([True, False, True], device="cuda")
    with torch.cuda.graph(graph):
        tm.unpack_(x.add_(1), mask, x[:2], accumulate=True)
    assert x.tolist() == [0, 0, 0]
    graph.replay()
    assert x.tolist() == [2, 1, 2]
