"""Bool algebra against NumPy."""

import numpy as np
import pytest
import strategies as some
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, describe, plain, run, run_with_meta, thread_count

import torchmask

REDUCTIONS = {
    torchmask.bool_sum: np.sum,
    torchmask.bool_any: np.any,
    torchmask.bool_all: np.all,
    torchmask.bool_max: np.max,
    torchmask.bool_min: np.min,
}


@given(st.data(), some.shapes(), some.thread_counts)
def test_elementwise(device, data, shape, threads):
    a, b = (data.draw(some.broadcast_masks(shape)) for _ in "ab")
    left, right = plain(a).numpy(), plain(b).numpy()
    with thread_count(threads):
        assert_same(run_with_meta(torchmask.bool_add, device, a, b), torch.tensor(left | right))
        assert_same(run_with_meta(torchmask.bool_mul, device, a, b), torch.tensor(left & right))
        assert_same(run_with_meta(torchmask.bool_not, device, a), torch.tensor(~left))


@given(st.data(), some.shapes().flatmap(some.masks), st.booleans(), some.thread_counts)
def test_reductions(device, data, mask, keepdim, threads):
    dim = data.draw(some.dims(mask.dim()))
    axis = tuple(dim) if isinstance(dim, list) else dim
    for ours, oracle in REDUCTIONS.items():
        try:
            expected = torch.tensor(oracle(plain(mask).numpy(), axis=axis, keepdims=keepdim))
        except ValueError:  # the largest or smallest of nothing
            with pytest.raises(RuntimeError, match="has size 0"):
                run(ours, device, mask, dim, keepdim)
            continue
        with thread_count(threads):
            assert_same(run_with_meta(ours, device, mask, dim, keepdim), expected)


@pytest.mark.parametrize("position", [0, 31, 32, 4095, 65536, 499_999, 999_970, 1_000_002])
@pytest.mark.parametrize("threads", [1, 3])
def test_stopping_early_misses_no_lone_element(device, position, threads):
    lone = torch.zeros(1_000_003, dtype=torch.bool)
    lone[position] = True
    with thread_count(threads):
        assert run(torchmask.bool_any, device, lone).item() is True
        assert run(torchmask.bool_all, device, ~lone).item() is False
        assert run(torchmask.bool_sum, device, lone).item() == 1


@pytest.mark.parametrize("dim", [0, 1, None])
def test_counts_outgrow_narrow_counters(device, dim):
    shape = (3, 70_001) if dim == 1 else (70_001, 40)
    mask = torch.full(shape, 255, dtype=torch.uint8).view(torch.bool)
    assert_same(run(torchmask.bool_sum, device, mask, dim), plain(mask).sum(dim))


def test_reducing_nothing(device):
    nothing = torch.zeros(0, dtype=torch.bool)
    results = [run(ours, device, nothing).item() for ours in list(REDUCTIONS)[:3]]
    assert results == [0, False, True]


@pytest.mark.parametrize(
    ("name", "stock"),
    [("sum", "sum"), ("any", "any"), ("all", "all"), ("max", "amax"), ("min", "amin")],
)
def test_an_empty_dim_list_and_a_0_dim_tensor_mean_what_they_do_to_stock(device, name, stock):
    ours, theirs = getattr(torchmask, f"bool_{name}"), getattr(torch, stock)
    for mask, dim in [(torch.rand(4, 5) < 0.5, []), (torch.tensor(True), -1)]:
        assert_same(run_with_meta(ours, device, mask, dim), theirs(mask, dim))


def test_elementwise_results_keep_the_layout(device):
    mask = (torch.rand(2, 3, 4, 5) < 0.5).contiguous(memory_format=torch.channels_last)
    assert describe(run(torchmask.bool_not, device, mask)) == describe(mask)
    assert describe(run(torchmask.bool_add, device, mask, mask[0, 0])) == describe(mask)
