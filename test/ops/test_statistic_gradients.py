"""The fused backward of the statistics, against stock autograd in float64 on the kept elements."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, assert_close, assert_same, run, thread_count
from test_memory import with_peak_bytes
from torch.fx.experimental.proxy_tensor import make_fx

import torchmask as tm

INF, NAN = math.inf, math.nan
STOCK = {
    "masked_softmax": lambda x: x.softmax(0),
    "masked_log_softmax": lambda x: x.log_softmax(0),
    "masked_whiten": lambda x: (x - x.mean()) / (x.var() + 1e-8).sqrt(),
    "masked_logsumexp": lambda x: x.logsumexp(0),
    "masked_var": lambda x: x.var(),
    "masked_std": lambda x: x.std(),
}
BY_ELEMENT = list(STOCK)[:3]
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
each_statistic = pytest.mark.parametrize("name", STOCK)


def by_group(tensor, dim):
    dims = list(range(tensor.dim())) if dim is None else dim if isinstance(dim, tuple) else [dim]
    moved = tensor.movedim(tuple(dims), tuple(range(-len(dims), 0)))
    return moved.reshape(-1, math.prod(tensor.shape[d] for d in dims))


def oracle(name, x, mask, grad, dim):
    x = x.detach().double().requires_grad_()
    values, kept = (by_group(each, dim) for each in torch.broadcast_tensors(x, mask))
    grads = by_group(grad, dim) if name in BY_ELEMENT else grad.flatten()
    fewest = 1 if "softmax" in name or "exp" in name else 2
    total = x[torch.zeros_like(x, dtype=torch.bool)].sum()
    for own, m, g in zip(values, kept, grads.double(), strict=True):
        if m.sum() >= fewest:
            total = total + (STOCK[name](own[m]) * (g[m] if g.dim() else g)).sum()
    return torch.autograd.grad(total, x)[0]


def gradient(name, dim, create_graph=False, **options):
    def of(x, mask, grad):
        x = x.detach().requires_grad_()
        result = getattr(tm, name)(x, mask, dim, **options)
        return torch.autograd.grad(result, x, grad, create_graph=create_graph)[0].detach()

    return of


def grad_for(name, x, mask, dim, **options):
    """With NaN wherever it must not matter."""
    result = getattr(tm, name)(x, mask, dim, **options)
    grad = torch.randn(result.shape).to(result.dtype)
    return grad.masked_fill(~mask if name in BY_ELEMENT else ~result.isfinite(), NAN)


def check(name, device, x, mask, dim, tolerance=None, **options):
    grad = grad_for(name, x, mask, dim, **options)
    found = run(gradient(name, dim, **options), device, x, mask, grad)
    expected = oracle(name, x, mask, grad, dim)
    tolerance = tolerance or max(TOLERANCE[x.dtype], TOLERANCE[grad.dtype])
    scale = max(1, float(grad.nan_to_num().abs().max()), float(expected.abs().max()))
    assert found.dtype == x.dtype
    assert_close(found.double(), expected, rtol=tolerance, atol=tolerance * scale)


@each_statistic
@given(data=st.data())
def test_any_layout(device, name, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 9, 17]), min_size=1, max_size=3))
    shape[data.draw(st.integers(0, len(shape) - 1))] = data.draw(st.sampled_from([1, 4, 19, 70]))
    mask_shape = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
    mask = torch.rand(mask_shape) < data.draw(st.sampled_from([0, 0.1, 0.5, 0.9, 1]))
    order = data.draw(st.permutations(range(len(shape))))
    step, start = data.draw(st.integers(1, 2)), data.draw(st.integers(0, 1))
    x = torch.empty(start + step * math.prod(shape), dtype=data.draw(st.sampled_from(FLOATS)))
    x = x[start::step].view([shape[d] for d in order])
    x = x.permute([order.index(d) for d in range(len(shape))])
    distinct = torch.randperm(x.numel()).view(shape) % 61 / 8 - 4 + torch.rand(shape) / 16
    x.copy_(distinct.masked_fill(~mask, NAN))
    several = [None, (0, 2)][: len(shape) - 1] if "softmax" not in name else []
    dim = data.draw(st.sampled_from([*range(len(shape)), *several]))
    # Whitening two close elements divides the rounding errors by their distance.
    slack = 50 if name == "masked_whiten" and x.dtype.itemsize > 2 else 1
    check(name, device, x, mask, dim, slack * TOLERANCE[x.dtype])


@each_statistic
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((1, 70001), 1),
        ((9, 5003), 1),
        ((130, 18), 1),
        ((1500, 33), 0),
        ((20011, 3), 0),
        ((70, 530), 0),
        ((2, 600, 70), 1),
    ],
)
def test_long_rows_and_columns(device, name, dtype, shape, dim):
    mask = torch.rand(shape) < 0.6
    check(name, device, (torch.randn(shape) * 2).to(dtype).masked_fill(~mask, NAN), mask, dim)


@each_statistic
@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_rows_of_a_few_elements(device, name, length):
    mask = torch.rand(601, length) < 0.7
    x = torch.rand(mask.shape, dtype=torch.float64) + 2 * torch.arange(length)
    check(name, device, x.masked_fill(~mask, NAN), mask, 1)


@pytest.mark.parametrize("name", ["masked_var", "masked_std", "masked_whiten", "masked_logsumexp"])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_data_far_from_zero(device, name, dim):
    mask = torch.rand(40, 300) < 0.5
    check(name, device, torch.randn(mask.shape) + 1e6, mask, dim)


@pytest.mark.parametrize("name", ["masked_std", "masked_whiten"])
@pytest.mark.parametrize("dim", [0, 1])
def test_squares_that_overflow_float32(device, name, dim):
    x, mask = torch.randn(40, 30) * 1e25, torch.rand(40, 30) < 0.7
    grad = grad_for(name, x, mask, dim)
    found, expected = (
        run(gradient(name, dim), device, x, mask, grad),
        oracle(name, x, mask, grad, dim),
    )
    assert_close(found.double(), expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@each_statistic
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("length", [6, 200, 700])
def test_special_values_agree_with_the_differentiable_formula(device, name, dim, length):
    x, mask = torch.randn(12, length), torch.rand(12, length) < 0.7
    mask[:, 0], mask[:, -3:], mask[8], mask[9, :-1] = False, True, False, False
    x[0], x[1], x[2], x[3, -1], x[4, -2], x[5, -1], x[6] = -INF, INF, NAN, -INF, INF, NAN, 2.5
    grad = torch.randn(x.shape if name in BY_ELEMENT else 12)
    grad[7], grad[8], grad[9], grad[10] = 0, INF, -3, NAN
    x, mask, grad = (each if dim else each.t().contiguous() for each in (x, mask, grad))
    fused, composed = (
        run(gradient(name, dim, each), device, x, mask, grad) for each in (False, True)
    )
    assert not fused[~mask].any() and not fused[~mask].signbit().any()
    assert torch.equal(fused.isfinite(), composed.isfinite())
    assert_close(fused[fused.isfinite()], composed[fused.isfinite()], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [each for each in STOCK if each != "masked_whiten"])
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_result_of_another_dtype(device, name, source, dtype):
    check(name, device, torch.randn(5, 40).to(source), torch.rand(5, 40) < 0.7, 1, dtype=dtype)


@each_statistic
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_an_input_that_grows_to_the_mask(device, name, dtype):
    check(name, device, torch.randn(1, 40).to(dtype), torch.rand(6, 40) < 0.7, 1)


@each_statistic
def test_no_elements_and_no_dimensions(device, name):
    for shape, dim in (((0, 3), 1), ((2, 0), 1), ((), -1)):
        x, mask = torch.ones(shape), torch.ones(shape, dtype=torch.bool)
        grad = torch.ones_like(getattr(tm, name)(x, mask, dim))
        expected = torch.full(shape, float(name == "masked_logsumexp"))
        assert_close(run(gradient(name, dim), device, x, mask, grad), expected)


@each_statistic
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_no_temporary_has_the_size_of_the_input(device, name, dtype, dim):
    x = torch.randn(600, 400, device=device).to(dtype).requires_grad_()
    mask = torch.rand(x.shape, device=device) < 0.5
    result = getattr(tm, name)(x, mask, -1 if dim is None and "softmax" in name else dim)
    grad = torch.ones_like(result)
    _, peak = with_peak_bytes(lambda: torch.autograd.grad(result, x, grad), device)
    assert x.nbytes <= peak <= 1.25 * x.nbytes


@each_statistic
@pytest.mark.parametrize("shape", [(300, 1000), (2, 200_000), (90_000, 3)])
def test_the_bits_do_not_depend_on_threads(name, shape):
    x, mask = torch.randn(shape), torch.rand(shape) < 0.5
    for dim in (0, 1):
        grad = grad_for(name, x, mask, dim)
        with thread_count(1):
            expected = gradient(name, dim)(x, mask, grad)
        with thread_count(3):
            assert_same(gradient(name, dim)(x, mask, grad), expected)


@each_statistic
def test_a_traced_backward_is_one_operator_that_refuses_a_derivative(name):
    x, mask = torch.randn(4, 9), torch.rand(4, 9) < 0.7
    grad = grad_for(name, x, mask, 1)

    def undetached(x, mask, grad):  # some versions of torch trace `detach` as an alias
        x = x.detach().requires_grad_()
        return torch.autograd.grad(getattr(tm, name)(x, mask, 1), x, grad)[0]

    traced = make_fx(undetached, tracing_mode="symbolic")(x, mask, grad)
    ours = [str(each.target) for each in traced.graph.nodes if "torchmask" in str(each.target)]
    assert ours == [f"torchmask.{name}.default", "torchmask._statistic_backward.default"]
    assert_same(traced(x, mask, grad), gradient(name, 1)(x, mask, grad))
    with pytest.raises(RuntimeError, match="create_graph=True"):
        traced(x, mask, grad.requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"statistic": "mean"}, "no statistic is called mean"),
        ({"dtype": torch.int32}, "needs floating dtypes"),
        ({"dtype": torch.float64}, "float64"),
        ({"grad": torch.ones(2, 3)}, "grad does not fit"),
        ({"statistic": "softmax", "grad": torch.ones(2, 4)}, "cannot broadcast"),
        ({"statistic": "softmax", "grad": torch.ones(2, 3).half()}, "grad does not fit"),
    ],
)
def test_errors(change, message):
    arguments = {"self": torch.ones(2, 3), "mask": torch.ones(3).bool(), "grad": torch.ones(2, 1)}
    arguments |= {"dim": [1], "statistic": "var", "dtype": torch.float32, "correction": 1, "eps": 0}
    with pytest.raises(RuntimeError, match=message):
        torch.ops.torchmask._statistic_backward(*(arguments | change).values())
