"""Derivatives: against finite differences, and against stock where those cannot tell."""

import math

import pytest
import torch
from catalogue import MEAN, STD, WRITERS, each_case, inputs, select
from support import F, T, assert_close, assert_same, no_sync, outputs, twin
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import torchmask

each_differentiable = each_case(without="indices bool")


def check_derivatives(function, *leaves):
    """Backward, double backward, forward, and forward over backward."""
    leaves = [leaf.requires_grad_() for leaf in leaves]
    assert gradcheck(function, leaves, check_forward_ad=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


def small_inputs(device, dtype=torch.float64):
    return [each.to(device) for each in inputs(2, 2, dtype)]


def gradients(function, device, *args, syncs=False):
    """The gradient of each floating argument, for a fixed, uneven and strided output gradient."""
    args = [twin(arg, device) for arg in args]
    leaves = [arg.requires_grad_() for arg in args if arg.is_floating_point() or arg.is_complex()]
    with no_sync(device, unless=syncs):
        result = outputs(function(*args))[0]
    weights = (torch.arange(2 * result.numel()) % 7 + 1).to(device, result.dtype)
    with no_sync(device):
        weights = weights[::2].view(result.shape)
        return torch.autograd.grad(result, leaves, weights, materialize_grads=True)


@each_differentiable
def test_against_finite_differences(device, case):
    x, y, mask = small_inputs(device)
    check_derivatives(lambda x, y: outputs(case.ours(x, y, mask))[0], x, y)


@each_case(having="moves")
def test_complex_against_finite_differences(device, case):
    x, y, mask = small_inputs(device, torch.complex128)
    leaves = x.requires_grad_(), y.requires_grad_()

    def function(x, y):
        return outputs(case.ours(x.conj(), y, mask))[0]

    assert gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


@each_differentiable
@pytest.mark.parametrize("varied", [0, 1])
def test_one_argument_at_a_time_in_forward_mode(device, case, varied):
    args, tangent = inputs(), torch.randn(3, 4, 5)

    def tangent_of(function, device, syncs):
        duals = [twin(arg, device) for arg in args]
        with forward_ad.dual_level():
            duals[varied] = forward_ad.make_dual(duals[varied], twin(tangent, device))
            with no_sync(device, unless=syncs):
                result = forward_ad.unpack_dual(outputs(function(*duals))[0])
        return torch.zeros_like(result.primal) if result.tangent is None else result.tangent

    assert_close(tangent_of(case.ours, device, case.syncs), tangent_of(case.stock, "cpu", True))


@each_case(WRITERS)
@pytest.mark.parametrize("view", ["slice", "transposed", "conjugate"])
def test_writing_to_a_view(device, case, view):
    is_complex = view == "conjugate" and "moves" in case.traits
    x, y, mask = small_inputs(device, torch.complex128 if is_complex else torch.float64)

    def function(x, y):
        base = torch.cat([x, x * 2], dim=2)
        part = base[..., 1:3]
        case.ours({"slice": part, "transposed": part.mT, "conjugate": part.conj()}[view], y, mask)
        return base

    leaves = x.requires_grad_(), y.requires_grad_()
    assert gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


@each_case(WRITERS)
def test_writing_from_an_argument_that_is_self(device, case):
    x, _, mask = small_inputs(device)

    def function(x):
        copy = x.clone()
        return case.ours(copy, copy, mask)

    check_derivatives(function, x)


@each_differentiable
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_gradients_match_stock_and_never_wait(device, case, dtype):
    x, y, mask = inputs(9, 17, dtype)
    ours = gradients(case.ours, device, x, y, mask, syncs=case.syncs)
    exact = gradients(case.stock, "cpu", x.double(), y.double(), mask)
    for actual, expected in zip(ours, exact, strict=True):
        assert actual.dtype == dtype
        # Half types are computed in float32, so fewer of their roundings add up.
        roundings = 8 if dtype == torch.float32 else 4
        tolerance = roundings * torch.finfo(dtype).eps * expected.abs().max().item()
        assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@each_case(without="indices bool unmasked")
@pytest.mark.filterwarnings("ignore:.*uint8 mask")
def test_gradients_with_unusual_mask_bytes(device, case):
    x, y, mask = inputs()
    expected = gradients(case.stock, "cpu", x, y, mask)
    for unusual in (mask.byte(), (mask.byte() * 254).view(torch.bool)):
        assert_close(gradients(case.ours, device, x, y, unusual, syncs=case.syncs), expected)


def test_the_unused_end_of_a_source_gets_zero(device):
    args = torch.zeros(4), torch.tensor([T, T, F, T]), torch.ones(2, 2)
    of_self, of_source = gradients(torchmask.masked_scatter, device, *args)
    assert (of_self.tolist(), of_source.tolist()) == ([0, 0, 5, 0], [[1, 3], [7, 0]])


@pytest.mark.parametrize(
    "dtypes", [(torch.float16, torch.float64), (torch.float32, torch.complex64)], ids=str
)
def test_promoted_branches_get_gradients_of_their_own_dtype(device, dtypes):
    args = torch.tensor([T, F, T]), *(torch.ones(3, dtype=dtype) for dtype in dtypes)
    expected = [torch.tensor([1, 0, 5]).to(dtypes[0]), torch.tensor([0, 3, 0]).to(dtypes[1])]
    assert_same(gradients(torchmask.where, device, *args), expected)


def test_normalize_into_another_dtype(device):
    def ours(image):
        return torchmask.normalize(image, MEAN, STD, scale=0.5, dtype=torch.bfloat16)

    def stock(image):
        return (image * 0.5 / torch.tensor(STD).view(3, 1, 1)).bfloat16()

    image = torch.rand(3, 4, 5)
    assert_close(gradients(ours, device, image), gradients(stock, "cpu", image))


def test_the_statistics_of_a_uint8_image(device):
    image = torch.randint(256, (2, 3, 2, 2), dtype=torch.uint8, device=device)
    mean, std = torch.tensor([MEAN, STD], dtype=torch.float64, device=device).view(2, 3, 1, 1)
    options = {"scale": 1 / 255, "dtype": torch.float64}
    check_derivatives(lambda *stats: torchmask.normalize(image, *stats, **options), mean, std)


@pytest.mark.parametrize(
    ("name", "values", "mask", "result", "gradient"),
    [
        ("amax", [-math.inf, 5], [T, F], -math.inf, [1, 0]),
        ("amax", [-math.inf, -math.inf], [T, F], -math.inf, [1, 0]),
        ("amax", [3, 3, 3, 1], [T, F, T, T], 3, [0.5, 0, 0.5, 0]),
        ("amin", [2, 2, 2, 0], [T, F, T, F], 2, [0.5, 0, 0.5, 0]),
        ("amax", [1, math.nan, math.inf], [T, F, F], 1, [1, 0, 0]),
        ("amin", [1, math.nan, math.nan], [T, T, F], math.nan, [0, 1, 0]),
        ("sum", [1, math.nan, math.inf], [T, F, F], 1, [1, 0, 0]),
        ("mean", [1, math.nan, 3], [T, F, T], 2, [0.5, 0, 0.5]),
        ("sum", [1, 2], [F, F], 0, [0, 0]),
        ("mean", [1, 2], [F, F], math.nan, [0, 0]),
        ("amax", [-math.inf, 2], [F, F], -math.inf, [0, 0]),
        ("amin", [1, math.inf], [F, F], math.inf, [0, 0]),
    ],
)
def test_reductions_with_ties_nan_and_nothing_kept(device, name, values, mask, result, gradient):
    reduce = getattr(torchmask, f"masked_{name}")
    x, mask = torch.tensor(values, dtype=torch.float32), torch.tensor(mask)
    assert gradients(reduce, device, x, mask)[0].tolist() == gradient
    x, mask = x.to(device), mask.to(device)
    tangent = torch.where(mask, 2.0, math.nan)
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(reduce(forward_ad.make_dual(x, tangent), mask))
    assert_close(dual.primal, torch.tensor(float(result)))
    assert dual.tangent.item() == 2 * sum(gradient)


def test_a_float16_mean_of_more_elements_than_float16_can_count(device):
    x, mask = torch.ones(2**17, dtype=torch.float16), torch.ones(2**17, dtype=torch.bool)
    (gradient,) = gradients(torchmask.masked_mean, device, x, mask)
    assert_same(gradient, torch.full_like(x, 2.0**-17))


@each_case(WRITERS)
def test_autograd_notices_a_write(device, case):
    x, y, mask = small_inputs(device)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        case.ours(x.requires_grad_(), y, mask)
    saved = x.exp()
    with torch.no_grad():
        case.ours(saved, y, mask)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@each_case(without="indices bool unmasked")
def test_autograd_notices_a_changed_mask(device, case):
    x, y, mask = small_inputs(device)
    result = outputs(case.ours(x.requires_grad_(), y, mask))[0]
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_failed_write_leaves_the_history_alone():
    leaf = torch.ones(3, requires_grad=True)
    x = leaf * 2
    with pytest.raises(RuntimeError, match="source has 1"):
        torchmask.masked_scatter_(x, torch.tensor([T, T, F]), torch.ones(1))
    x.sum().backward()
    assert leaf.grad.tolist() == [2, 2, 2]


def test_the_count_has_no_gradient(device):
    x, _, mask = small_inputs(device)
    rows, count = torchmask.pack(x.requires_grad_(), mask, mask.numel())
    assert (rows.requires_grad, count.requires_grad) == (True, False)


def test_a_long_chain_is_freed_without_recursion():
    x, mask = torch.ones(1, requires_grad=True), torch.tensor([F])
    chain = x
    for _ in range(100_000):
        chain = torchmask.masked_fill(chain, mask, 0)
    chain.backward()
    del chain
    assert x.grad.item() == 1


@pytest.mark.slow
def test_compiled_autograd_traces_every_node_once_for_all_sizes():
    cases = select(without="indices bool")
    graphs = []

    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="aot_eager", fullgraph=True, dynamic=True)

    def backward(side, x, y, mask):
        x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
        results = [outputs(getattr(case, side)(x, y, mask))[0] for case in cases.values()]
        sum(each.square().sum() for each in results).backward()
        return x.grad, y.grad

    for height, width in [(4, 5), (6, 7), (9, 8)]:
        arguments = inputs(height, width, torch.float64)
        expected = backward("stock", *arguments)
        with torch._dynamo.compiled_autograd._enable(compiler, dynamic=True):
            assert_close(backward("ours", *arguments), expected)
    assert len(graphs) == 1


def test_compiled_autograd_tells_options_apart():
    x = torch.ones(1, 1, 1, requires_grad=True)
    for scale, std in [(1.0, 2.0), (3.0, 2.0), (3.0, 4.0)]:
        x.grad = None
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            torchmask.normalize(x, [0.0], [std], scale=scale).sum().backward()
        assert x.grad.item() == scale / std
