"""Statistics and softmax against float64 on each group's kept elements, with NaN in all others."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    INTEGERS,
    assert_close,
    assert_equal,
    assert_same,
    run,
    run_with_meta,
    thread_count,
)

import torchmask as tm

INF, NAN = math.inf, math.nan
# What to do with the kept elements of a group, and the result for a group with too few.
REDUCTIONS = {
    "masked_var": (lambda x: x.var() if len(x) > 1 else NAN, NAN),
    "masked_std": (lambda x: x.std() if len(x) > 1 else NAN, NAN),
    "masked_logsumexp": (lambda x: x.logsumexp(0), -INF),
}
RESCALINGS = {
    "masked_softmax": (lambda x: x.softmax(0), 0),
    "masked_log_softmax": (lambda x: x.log_softmax(0), -INF),
    "masked_whiten": (lambda x: (x - x.mean()) / (x.var() + 1e-8).sqrt() if len(x) > 1 else 0, 0),
}
POSITIONS = {"masked_argmax": torch.argmax, "masked_argmin": torch.argmin}
REAL = [*REDUCTIONS, *RESCALINGS]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 4e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def oracle(name, x, mask, dim):
    x, mask = torch.broadcast_tensors(x.double() if x.is_floating_point() else x.long(), mask)
    groups, masks = ((t.flatten() if dim is None else t.movedim(dim, -1)) for t in (x, mask))
    flat = list(zip(*(t.reshape(-1, t.shape[-1]) for t in (groups, masks)), strict=True))
    if name in POSITIONS:
        found = [m.nonzero()[POSITIONS[name](g[m]), 0] if m.any() else -1 for g, m in flat]
        return torch.tensor(found).view(groups.shape[:-1])
    if name in REDUCTIONS:
        function, empty = REDUCTIONS[name]
        found = [function(g[m]) if m.any() else empty for g, m in flat]
        return torch.tensor(found, dtype=torch.float64).view(groups.shape[:-1])
    function, fill = RESCALINGS[name]
    result = torch.full((len(flat), groups.shape[-1]), fill, dtype=torch.float64)
    for row, (g, m) in zip(result, flat, strict=True):
        row[m] = function(g[m])
    return result.view(x.shape) if dim is None else result.view(groups.shape).movedim(-1, dim)


def check(name, device, x, mask, dim, dtype=None, tolerance=None):
    options = {"dtype": dtype} if dtype else {}
    result = run_with_meta(getattr(tm, name), device, x, mask, dim, **options)
    expected = oracle(name, x, mask, dim)
    if name in POSITIONS:
        return assert_same(result, expected)
    tolerance = tolerance or TOLERANCE[dtype or x.dtype]
    return assert_close(result, expected.to(dtype or x.dtype), rtol=tolerance, atol=tolerance)


def spoiled(x, mask):
    return x.masked_fill(~mask, NAN)


@pytest.mark.parametrize("name", [*REAL, *POSITIONS])
@given(data=st.data())
def test_any_layout(device, name, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 17]), min_size=1, max_size=3))
    shape[data.draw(st.integers(0, len(shape) - 1))] = data.draw(st.sampled_from([1, 4, 19, 70]))
    dtype = data.draw(st.sampled_from(FLOATS))
    mask_shape = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
    mask = torch.rand(mask_shape) < data.draw(st.sampled_from([0, 0.1, 0.5, 0.9, 1]))
    order = data.draw(st.permutations(range(len(shape))))
    step, start = data.draw(st.integers(1, 2)), data.draw(st.integers(0, 1))
    stored = [shape[d] for d in order]
    x = torch.empty(start + step * math.prod(shape), dtype=dtype)[start::step].view(stored)
    x = x.permute([order.index(d) for d in range(len(shape))])
    x.copy_(spoiled((torch.randn(shape) * 8).round() / 4, mask))  # with ties
    dims = [*range(-1, len(shape)), *([] if "softmax" in name else [None])]
    check(name, device, x, mask, data.draw(st.sampled_from(dims)))


@pytest.mark.parametrize("name", [*REAL, *POSITIONS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3, 2048), 1),
        ((3, 4096), 1),
        ((2, 4099), 1),
        ((5, 600), 1),
        ((1, 70001), 1),
        ((1500, 33), 0),
        ((70, 1030), 0),
        ((9, 5003), 1),
        ((2, 520, 19), 1),
        *(((131, length), 1) for length in (1, 2, 7, 16, 18, 33, 127, 128, 129)),
    ],
)
def test_long_rows_and_columns(device, name, dtype, shape, dim):
    mask = torch.rand(shape) < 0.5
    check(name, device, spoiled(torch.randn(shape, dtype=dtype) * 5, mask), mask, dim)


@pytest.mark.parametrize("name", [*REAL, *POSITIONS])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("length", [6, 200, 5000])
def test_kept_nan_and_infinities(device, name, dim, length):
    x, mask = torch.randn(18, length), torch.rand(18, length) < 0.7
    mask[:, 0], mask[:, -3:] = False, True
    x[0], x[1], x[2] = -INF, INF, NAN
    x[3, -1], x[4, -2], x[5, -3:] = -INF, INF, NAN
    x[6, :-1], x[7, -2:] = -INF, torch.tensor([INF, -INF])
    x[8], x[9] = torch.finfo(x.dtype).min, 3e38
    x, mask = (each if dim else each.t().contiguous() for each in (spoiled(x, mask), mask))
    check(name, device, x, mask, dim)


@pytest.mark.parametrize("name", ["masked_var", "masked_std", "masked_whiten"])
@pytest.mark.parametrize(
    ("dtype", "centre", "tolerance"), [(torch.float32, 1e6, 1e-5), (torch.float64, 1e9, 1e-6)]
)
@pytest.mark.parametrize("dim", [0, 1, None])
def test_data_far_from_zero(device, name, dtype, centre, tolerance, dim):
    mask = torch.rand(40, 300) < 0.5
    x = spoiled(torch.randn(mask.shape, dtype=dtype) + centre, mask)
    check(name, device, x, mask, dim, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_softmax_is_accurate_over_the_whole_range(device, dtype):
    x = torch.linspace(math.log(torch.finfo(dtype).tiny) + 10, 0, 2001, dtype=dtype)
    result = run(tm.masked_softmax, device, x, torch.ones(2001, dtype=torch.bool))
    assert_close(result.double(), x.double().softmax(0), rtol=8 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("name", POSITIONS)
@pytest.mark.parametrize("dtype", [*INTEGERS, torch.bool])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_positions_among_integers(device, name, dtype, dim):
    x, mask = torch.randint(-3, 3, (21, 37)).to(dtype), torch.rand(21, 37) < 0.3
    if dtype != torch.bool:
        x[0], x[1] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    check(name, device, x, mask, dim)


@pytest.mark.parametrize("name", [name for name in REAL if name != "masked_whiten"])
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_result_has_the_dtype_asked_for(device, name, source, dtype):
    mask = torch.rand(19, 37) < 0.6
    for dim in (0, 1):
        check(name, device, spoiled(torch.randn(mask.shape).to(source), mask), mask, dim, dtype)


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, torch.bool])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [0, 1])
def test_sums_and_means_in_a_wider_dtype(device, source, dtype, dim):
    x, mask = (torch.randn(90, 70) * 20 + 60).clamp(0, 120).to(source), torch.rand(90, 70) < 0.6
    if source == torch.int64:
        x = x << 56  # their sum would wrap
    total = torch.where(mask, x.double(), 0).sum(dim)
    close = {"rtol": TOLERANCE[dtype], "atol": 0}
    assert_close(
        run_with_meta(tm.masked_sum, device, x, mask, dim, dtype=dtype), total.to(dtype), **close
    )
    mean = run_with_meta(tm.masked_mean, device, x, mask, dim, dtype=dtype)
    assert_close(mean, (total / mask.sum(dim)).to(dtype), **close)


def test_an_integer_sum_in_another_integer_dtype(device):
    x, mask = torch.randint(256, (9, 400), dtype=torch.uint8), torch.rand(9, 400) < 0.9
    for dtype in (torch.int16, torch.int32):
        assert_same(
            run(tm.masked_sum, device, x, mask, 1, dtype=dtype), (x * mask).sum(1, dtype=dtype)
        )


def test_a_wider_dtype_makes_no_copy():
    x, mask = torch.randn(1 << 20).bfloat16(), torch.rand(1 << 20) < 0.5
    with torch.profiler.profile(profile_memory=True) as profile:
        for function in (tm.masked_sum, tm.masked_mean, tm.masked_var, tm.masked_logsumexp):
            function(x, mask, dtype=torch.float64)
    assert 0 < max(each.cpu_memory_usage for each in profile.events()) < x.nbytes / 100


@pytest.mark.parametrize("name", ["masked_sum", "masked_mean", "masked_amax", *REAL, *POSITIONS])
def test_self_expands_only_at_the_rank_of_the_mask(device, name):
    function = getattr(tm, name)
    x, mask = torch.randn(1, 7, dtype=torch.float64, requires_grad=True), torch.rand(5, 7) < 0.6
    mask[:, :2] = True
    assert_close(
        run(function, device, x.detach(), mask, 1), function(x.detach().repeat(5, 1), mask, 1)
    )
    if name not in POSITIONS:
        assert torch.autograd.gradcheck(
            lambda x: function(x, mask, 1).exp(), x, check_forward_ad=True
        )
    with pytest.raises(RuntimeError, match=f"{name}: mask of shape .* does not broadcast"):
        run(function, device, x[0], mask, 0)


@pytest.mark.parametrize("name", REAL)
def test_what_is_dropped_reaches_no_derivative(device, name):
    mask = torch.rand(5, 9) < 0.6
    mask[0], mask[1], mask[2:, :3] = False, torch.arange(9) == 4, True
    clean = torch.randn(5, 9, dtype=torch.float64)

    def derivatives(x, mask, spare):
        x = x.requires_grad_()
        result = getattr(tm, name)(x, mask, 1)
        weights = torch.arange(1.0, 1 + result.numel(), device=x.device).view(result.shape).double()
        weights = weights.where(mask if name in RESCALINGS else mask.any(1), spare)
        (first,) = torch.autograd.grad(result, x, weights, create_graph=True)
        tangent = torch.where(mask, x.detach().sin(), spare)
        _, forward = torch.func.jvp(
            lambda x: getattr(tm, name)(x, mask, 1), (x.detach(),), (tangent,)
        )
        return first, forward

    expected = run(derivatives, "cpu", clean, mask, 0.0)
    assert all(each.isfinite().all() for each in expected)
    assert not expected[0][~mask].any()
    for spare in (NAN, INF):
        assert_close(
            run(derivatives, device, clean.masked_fill(~mask, spare), mask, spare), expected
        )
    x = spoiled(clean, mask).requires_grad_()
    result = getattr(tm, name)(x, mask, 1)
    (first,) = torch.autograd.grad(result, x, torch.rand_like(result), create_graph=True)
    assert torch.autograd.grad(first.square().sum(), x)[0].isfinite().all()


def test_options(device):
    x = torch.tensor([[1.0, 2, 4, NAN], [5, 7, NAN, NAN], [NAN] * 4])
    mask = ~x.isnan()

    def of(function, **options):
        return run(function, device, x, mask, 1, **options)

    assert_close(of(tm.masked_var, correction=2, empty=9), torch.tensor([14 / 3, 9, 9]))
    assert_close(of(tm.masked_std, correction=0.5), torch.tensor([28 / 15, 4 / 3, NAN]).sqrt())
    assert_equal(of(tm.masked_whiten, correction=2)[1:], torch.zeros(2, 4))
    assert_close(of(tm.masked_whiten, eps=2)[1], torch.tensor([-0.5, 0.5, 0, 0]))
    assert_equal(of(tm.masked_argmax, keepdim=True, empty=7), torch.tensor([[2], [1], [7]]))
    assert_equal(of(tm.masked_logsumexp, empty=3)[2], torch.tensor(3.0))
    assert_equal(of(tm.masked_log_softmax, fill=0.5)[~mask], torch.full((7,), 0.5))


@pytest.mark.parametrize("name", [*REAL, *POSITIONS])
def test_no_elements_and_no_dimensions(device, name):
    function = getattr(tm, name)
    assert run(function, device, torch.ones(0, 3), torch.ones(3).bool(), 1).numel() == 0
    nothing = run(function, device, torch.ones(2, 0), torch.ones(2, 0).bool(), 1)
    expected = oracle(name, torch.ones(2, 1), torch.zeros(2, 1).bool(), 1)
    assert_equal(nothing, (expected[:, :0] if name in RESCALINGS else expected).to(nothing.dtype))
    one = run(function, device, torch.tensor(2.0), torch.tensor(True))
    assert_equal(one, oracle(name, torch.tensor(2.0), torch.tensor(True), None).to(one.dtype))


@pytest.mark.parametrize("name", [*REAL, *POSITIONS])
@pytest.mark.parametrize("shape", [(300, 1000), (2, 200_000), (9000, 18)])
def test_the_bits_do_not_depend_on_threads(name, shape):
    x, mask = torch.randn(shape), torch.rand(shape) < 0.5
    for dim in (0, 1):
        with thread_count(1):
            expected = getattr(tm, name)(x, mask, dim)
        with thread_count(3):
            assert_same(getattr(tm, name)(x, mask, dim), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, m: tm.masked_var(x.long(), m), "masked_var: dtype Long is not supported"),
        (lambda x, m: tm.masked_whiten(x.long(), m), "masked_whiten: dtype Long is not supported"),
        (lambda x, m: tm.masked_softmax(x, m, 2), "masked_softmax: dim 2 is out of range"),
        (lambda x, m: tm.masked_softmax(x, x), "masked_softmax: mask must be a bool tensor"),
        (lambda x, m: tm.masked_mean(x, m, dtype=torch.int32), "result of dtype Int from Float"),
        (lambda x, m: tm.masked_sum(x, m, dtype=torch.cfloat), "result of dtype ComplexFloat"),
        (lambda x, m: tm.masked_log_softmax(x.half(), m, fill=-1e9), "without overflow"),
        (lambda x, m: tm.masked_whiten(x, m, eps=-1), "eps must not be negative"),
        (lambda x, m: tm.masked_var(x, m, correction=NAN), "correction must be finite"),
    ],
)
def test_errors(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        run(call, device, torch.ones(2, 3), torch.ones(2, 3).bool())
