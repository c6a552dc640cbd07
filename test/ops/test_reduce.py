"""Masked reductions against NumPy, in float64 and int64."""

import math

import numpy as np
import pytest
import strategies as some
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    INTEGERS,
    F,
    T,
    assert_close,
    assert_equal,
    assert_same,
    plain,
    run,
    run_with_meta,
    thread_count,
)

import torchmask

NAMES = ["sum", "mean", "amax", "amin"]
REDUCIBLE = [*FLOATS, *INTEGERS, torch.uint16, torch.uint32, torch.bool]
# Inner, outer, middle and whole reductions, under element, row and column masks.
LAYOUTS = [
    ((300, 1001), (300, 1001), 1),
    ((1001, 300), (1001, 300), 0),
    ((300, 1001), (300, 1001), None),
    ((7, 500, 67), (7, 500, 1), 1),
    ((7, 500, 67), (7, 500, 1), None),
    ((7, 500, 67), (67,), (0, 2)),
    ((50_001, 3), (50_001, 3), 1),
    ((50_001, 3), (50_001, 1), 0),
]


def operator(name):
    return getattr(torchmask, f"masked_{name}")


def value_range(dtype):
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def oracle(name, x, mask, dim=None, keepdim=False, empty=None):
    values = plain(x).to(torch.float64 if x.is_floating_point() else torch.int64).numpy()
    kept = np.broadcast_to(plain(mask).numpy(), values.shape)
    along = {"axis": tuple(dim) if isinstance(dim, list) else dim, "keepdims": keepdim}
    count, (lowest, highest) = kept.sum(**along), value_range(x.dtype)
    start = {"amax": lowest, "amin": highest}.get(name, 0)
    combine = {"amax": np.max, "amin": np.min}.get(name, np.sum)
    with np.errstate(invalid="ignore"):
        result = combine(np.where(kept, values, start), initial=start, **along)
        result = result / count if name == "mean" else result
    result = result if empty is None else np.where(count == 0, empty, result)
    widens = name == "sum" and not x.is_floating_point()
    return torch.tensor(result).to(torch.int64 if widens else x.dtype)


def assert_reduced(name, actual, expected):
    """The sums here are exact, which leaves only the rounding of a mean's division."""
    if name == "mean":
        info = torch.finfo(expected.dtype)
        assert_close(actual, expected, rtol=info.eps, atol=info.smallest_normal * info.eps)
    elif expected.is_floating_point():
        assert_equal(actual, expected)
    else:
        assert_same(actual, expected)


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data(), shape=some.shapes(), keepdim=st.booleans(), threads=some.thread_counts)
def test_reduction(device, name, data, shape, keepdim, threads):
    integral = name != "mean" and data.draw(some.rarely(3))
    dtype = data.draw(st.sampled_from(REDUCIBLE[len(FLOATS) :] if integral else FLOATS))
    content = some.small_numbers if name in ("sum", "mean") or integral else some.pixels
    x = data.draw(some.tensors(shape, dtype, content))
    args = x, data.draw(some.broadcast_masks(shape)), data.draw(some.dims(len(shape))), keepdim
    empty = data.draw(st.sampled_from([None, 1]))
    with thread_count(threads):
        result = run_with_meta(operator(name), device, *args, empty=empty)
    assert_reduced(name, result, oracle(name, *args, empty))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "mask_shape", "dim"), LAYOUTS, ids=str)
def test_only_a_kept_nan_or_infinity_counts(device, dtype, shape, mask_shape, dim):
    mask = torch.rand(mask_shape) < 0.5
    poison = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(3, shape)]
    clean = torch.where(mask, torch.randint(-9, 10, shape), poison).to(dtype)
    tainted = torch.where(torch.rand(shape) < 1e-4, poison.to(dtype), clean)
    for name in NAMES:
        for x in (clean, tainted):
            result = run(operator(name), device, x, mask, dim)
            assert_reduced(name, result, oracle(name, x, mask, dim))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_kept_nan_propagates_from_any_position(device, name, dtype):
    x = torch.randn(70, 70).fill_diagonal_(math.nan).to(dtype)
    for dim in (0, 1):
        assert run(operator(name), device, x, torch.ones(70, 70).bool(), dim).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("shape", "mask_shape", "dim"), LAYOUTS, ids=str)
def test_the_thread_count_changes_no_bit(dtype, shape, mask_shape, dim):
    x, mask = torch.randn(shape, dtype=dtype), torch.rand(mask_shape) < 0.5
    results = []
    for threads in (1, 2, 3, 7):
        with thread_count(threads):
            results.append([operator(name)(x, mask, dim) for name in NAMES])
    for result in results[1:]:
        assert_same(result, results[0])


@pytest.mark.parametrize(
    ("shape", "mask_shape", "dim"),
    [
        ((2**22,), (2**22,), 0),
        ((4, 2**20), (2**20,), 1),
        ((2**21, 2), (2**21, 2), 0),
        ((2**17, 32), (2**17, 1), 0),
        ((2**19, 8), (2**19, 1), None),
    ],
    ids=str,
)
@pytest.mark.parametrize("values", ["random", "constant"])
def test_a_long_sum_is_as_accurate_as_stock(device, shape, mask_shape, dim, values):
    """Adding a constant again and again is the worst case: every rounding goes the same way."""
    x = torch.rand(shape) + 1 if values == "random" else torch.full(shape, 0.1)
    mask = torch.rand(mask_shape) < 0.9
    exact = (x.double() * mask).sum(dim)

    def error(total):
        return (total.cpu() / exact - 1).abs().max().item()

    allowed = 2 * error((x * mask).sum(dim)) + 2 * torch.finfo().eps
    assert error(run(torchmask.masked_sum, device, x, mask, dim)) <= allowed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [1000, 100_000])
def test_half_types_accumulate_and_count_in_float32(device, dtype, length):
    x, mask = torch.full((length, 2), 100, dtype=dtype), torch.ones(length, 2, dtype=torch.bool)
    assert run(torchmask.masked_mean, device, x, mask).item() == 100
    assert run(torchmask.masked_mean, device, x, mask, 0).tolist() == [100, 100]


def test_a_mean_divides_by_the_broadcast_count(device):
    x, mask = torch.arange(6.0).view(2, 3), torch.tensor([T, F, T])
    assert run(torchmask.masked_mean, device, x, mask).item() == 2.5


@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_the_default_where_nothing_is_kept(device, dtype):
    x, mask = torch.ones(3).to(dtype), torch.zeros(3, dtype=torch.bool)
    results = [run(operator(name), device, x, mask).item() for name in ("sum", "amax", "amin")]
    assert results == [0, *value_range(dtype)]
    if dtype in FLOATS:
        assert math.isnan(run(torchmask.masked_mean, device, x, mask).item())


@pytest.mark.parametrize(
    ("name", "identity"), [("sum", 0), ("mean", 0), ("amax", -math.inf), ("amin", math.inf)]
)
def test_a_kept_identity_is_not_mistaken_for_nothing(device, name, identity):
    x, mask = torch.full((2, 100), float(identity)), torch.zeros(2, 100, dtype=torch.bool)
    mask[0, 37] = True
    assert run(operator(name), device, x, mask, 1, empty=7).tolist() == [identity, 7]
    assert run(operator(name), device, x.t(), mask.t(), 0, empty=7).tolist() == [identity, 7]


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_dim_list_reduces_everything(device, name):
    x, mask = torch.arange(6.0).view(2, 3), torch.tensor([T, F, T])
    assert_equal(run_with_meta(operator(name), device, x, mask, []), oracle(name, x, mask))


def test_a_sum_next_to_overflow_stays_finite():
    x = torch.zeros(1025, dtype=torch.float64)
    x[0], x[-1] = -1.5 * 2.0**971, torch.finfo(torch.float64).max
    assert torchmask.masked_sum(x, torch.tensor(True)) == x[0] + x[-1]
