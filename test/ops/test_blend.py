"""where and masked_fill against their namesakes."""

import itertools
import math

import pytest
import strategies as some
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    NUMERIC,
    F,
    T,
    assert_equal,
    assert_same,
    assert_writes,
    bits,
    plain,
    run,
    run_with_meta,
    thread_count,
)

import torchmask

PROMOTABLE = [*FLOATS, *INTEGERS, *COMPLEX, torch.bool]


@given(st.data(), some.shapes(), some.dtypes(), some.thread_counts)
def test_where(device, data, shape, dtype, threads):
    mask = data.draw(some.broadcast_masks(shape))
    a, b = (data.draw(some.tensors(data.draw(some.broadcastable(shape)), dtype)) for _ in "ab")
    with thread_count(threads):
        result = run_with_meta(torchmask.where, device, mask, a, b)
    assert_same(result, torch.where(plain(mask), bits(a), bits(b)).view(dtype))


@given(st.data(), some.shapes())
def test_where_with_numbers_and_mixed_dtypes(device, data, shape):
    def branch():
        if data.draw(some.rarely(3)):
            return data.draw(st.sampled_from([3, -0.0, 2.5, True, 1j]))
        dtype = data.draw(st.sampled_from([*FLOATS[:2], *INTEGERS, *COMPLEX, torch.bool]))
        own_shape = data.draw(some.broadcastable(shape))
        return data.draw(some.tensors(own_shape, dtype, some.small_numbers))

    args = data.draw(some.broadcast_masks(shape)), branch(), branch()
    expected = torch.where(*(plain(arg) if torch.is_tensor(arg) else arg for arg in args))
    assert_same(run_with_meta(torchmask.where, device, *args), expected)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_where_promotes_as_stock_does(device):
    mask, values = torch.tensor([T, F, T]), torch.tensor([0, 1, 5])
    branches = [True, 3, 2.5]
    branches += [each.to(dtype) for dtype in PROMOTABLE for each in (values, values[2])]
    for a, b in itertools.product(branches, repeat=2):
        dtype = torch.result_type(a, b)
        expected = torch.where(mask, *(bits(torch.as_tensor(each).to(dtype)) for each in (a, b)))
        assert_same(run_with_meta(torchmask.where, device, mask, a, b), expected.view(dtype))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::3], ids=str)
def test_where_keeps_a_shared_layout_and_masked_fill_does_not(device, order):
    a, b = (torch.randn(2, 3, 4, 5).permute(order) for _ in "ab")
    for args in [(a > 0, a, b), (a > 0, a, 0), (a > 0, 1, 0), (plain(a[0] > 0), a, b[:, :1])]:
        assert run_with_meta(torchmask.where, device, *args).stride() == a.stride()
    assert run_with_meta(torchmask.masked_fill, device, a, a > 0, 1).is_contiguous()


@pytest.mark.parametrize("in_place", [False, True])
@given(data=st.data(), shape=some.shapes(), dtype=some.dtypes(), threads=some.thread_counts)
def test_masked_fill(device, in_place, data, shape, dtype, threads):
    x = data.draw(some.destinations(shape, dtype, in_place))
    mask = data.draw(some.broadcast_masks(shape))
    if dtype in NUMERIC and data.draw(st.booleans()):
        value = data.draw(st.sampled_from([True, 2, 64.0]))
        element = torch.tensor(float(value)).to(dtype)
    else:
        value = element = data.draw(some.tensors((), dtype))
    expected = torch.where(plain(mask), bits(element), bits(x)).view(dtype)
    with thread_count(threads):
        if in_place:
            assert_writes(expected, torchmask.masked_fill_, device, x, mask, value)
        else:
            result = run_with_meta(torchmask.masked_fill, device, x, mask, value)
            assert_same(result, expected)
            assert result.is_contiguous()


@pytest.mark.parametrize("dtype", PROMOTABLE, ids=str)
def test_masked_fill_accepts_and_rejects_the_numbers_that_stock_does(device, dtype):
    x, mask = torch.zeros(2, dtype=dtype), torch.tensor([T, F])
    integers = [0, -1, 127, 128, 255, 256, -129, -256, 2**15, 2**31, 2**63 - 1, -(2**63)]
    floats = [-0.0, 2.7, 65504.0, 7e4, -1e9, 1e39, 1e-60, math.inf, -math.inf, math.nan]
    for value in [True, *integers, *floats, 2 + 0j, 1 + 2j]:
        try:
            expected = x.masked_fill(mask, value)
        except RuntimeError:
            for place in (device, "meta"):
                with pytest.raises(RuntimeError, match=r"masked_fill: value .* without overflow"):
                    run(torchmask.masked_fill, place, x, mask, value)
        else:
            assert_equal(run(torchmask.masked_fill, device, x, mask, value), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.complex64], ids=str)
def test_masked_fill_converts_a_tensor_value(device, dtype):
    args = torch.zeros(2, dtype=dtype), torch.tensor([T, F]), torch.tensor(2.7, dtype=torch.float64)
    assert_same(run(torchmask.masked_fill, device, *args), torch.masked_fill(*args))


def test_a_0_dim_cpu_tensor_suits_any_device(device):
    x, mask = torch.tensor([1.0, 2.0]), torch.tensor([T, F])
    value, yes = torch.tensor(7.0), torch.tensor(True)

    def calls(x, mask):
        return (
            torchmask.masked_fill(x, mask, value),
            torchmask.masked_fill(x, mask, value.long()),
            torchmask.where(mask, value, x),
            torchmask.where(mask, x, value.double()),
            torchmask.where(yes, x, 0),
            torchmask.bool_mul(mask, yes),
        )

    results = [each.tolist() for each in run(calls, device, x, mask)]
    assert results == [[7, 2], [7, 2], [7, 2], [1, 7], [1, 2], [T, F]]
