"""linear_cross_entropy against linear and cross_entropy in float64."""

import functools
import math

import pytest
import torch
from support import assert_close, run
from test_memory import with_peak_bytes
from torch.nn import functional

import torchmask as tm
from torchmask._ops import chunks


def stock(x, matrix, target, linear_bias=None, size=None, scale=1, softcap=None, **options):
    logits = functional.linear(x, matrix, linear_bias).reshape(-1, len(matrix)) * scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(logits, target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def arguments(shape=(3, 9), share=0.5, ignore_index=-100):
    target = torch.randint(11, shape).masked_fill(torch.rand(shape) >= share, ignore_index)
    reals = torch.randn(*shape, 6), torch.randn(11, 6), torch.randn(11)
    return *(each.double() for each in reals), target


def with_gradients(function, **options):
    def step(x, weight, bias, target):
        leaves = [each.requires_grad_() for each in (x, weight, bias)]
        loss = function(x, weight, target, linear_bias=bias, **options)
        shares = torch.arange(2, 2 + loss.numel(), device=x.device).view(loss.shape) / 4
        return loss, *torch.autograd.grad(loss, leaves, shares.to(loss.dtype))

    return step


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNKS", dict.fromkeys(chunks.CHUNKS, (44, 1)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("size", [None, 27])
@pytest.mark.parametrize(("smoothing", "ignored"), [(0, -100), (0.2, 3)])
def test_loss_and_gradients(device, reduction, share, size, smoothing, ignored):
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": ignored}
    x, *rest = arguments(share=share, ignore_index=ignored)
    expected = run(with_gradients(stock, **options), "cpu", x, *rest)
    ours = with_gradients(tm.linear_cross_entropy, size=size, **options)
    x = x.masked_fill((rest[-1] == ignored)[..., None], math.nan)
    assert_close(run(ours, device, x, *rest, syncs=size is None), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("share", "size"), [(0, None), (0.6, None), (0.6, 27)])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weighs", [False, True])
@pytest.mark.parametrize(("scale", "softcap"), [(1, None), (-0.3, None), (2, 1.5)])
def test_class_weights_scale_and_soft_cap(
    device, reduction, share, size, smoothing, weighs, scale, softcap
):
    options = {"reduction": reduction, "label_smoothing": smoothing, "size": size}
    options |= {"scale": scale, "softcap": softcap}

    def step(function, weights, *given):
        return with_gradients(function, weight=weights if weighs else None, **options)(*given)

    given = torch.rand(11).double().index_fill(0, torch.tensor(2), 0), *arguments(share=share)
    found = run(
        functools.partial(step, tm.linear_cross_entropy), device, *given, syncs=size is None
    )
    assert_close(found, run(functools.partial(step, stock), "cpu", *given))


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="needs torch 2.14")
@pytest.mark.parametrize("shape", [(), (9,)])
def test_a_call_of_torchs_function_can_be_pointed_at_ours(shape):
    x, matrix, bias, target = arguments(shape, share=0.8 if shape else 1)
    options = {"linear_bias": bias, "weight": torch.rand(11).double(), "ignore_index": None}
    options["options"] = torch.nn.LinearCrossEntropyOptions()
    expected = functional.linear_cross_entropy(x, matrix, target, **options)
    assert_close(tm.linear_cross_entropy(x, matrix, target, **options), expected)


def test_the_loss_has_the_dtype_asked_for():
    x, matrix, _, target = arguments()
    x, matrix = x.bfloat16(), matrix.bfloat16()
    loss = tm.linear_cross_entropy(x, matrix, target, dtype=torch.float32)
    logits = functional.linear(x, matrix).double().flatten(0, 1)
    assert_close(loss, functional.cross_entropy(logits, target.flatten()).float())


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_no_copy_of_the_weights_gradient_is_held(monkeypatch, softcap):
    monkeypatch.setattr(chunks, "CHUNKS", dict.fromkeys(chunks.CHUNKS, (20_000, 1)))
    x, matrix = (
        torch.randn(100, 200, requires_grad=True),
        torch.randn(1000, 200, requires_grad=True),
    )

    def step():
        loss = tm.linear_cross_entropy(x, matrix, torch.arange(100), softcap=softcap)
        return torch.autograd.grad(loss, (x, matrix))

    assert matrix.nbytes < with_peak_bytes(step, "cpu")[1] < 1.5 * matrix.nbytes


def test_a_batch_of_gradients():
    x, matrix, _, target = arguments()
    shares = torch.tensor([1.0, -2]).double()
    losses = (f(x, matrix.requires_grad_(), target) for f in (tm.linear_cross_entropy, stock))
    assert_close(
        *(torch.autograd.grad(each, matrix, shares, is_grads_batched=True) for each in losses)
    )


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 1, 4)])
def test_any_rank(shape):
    given = arguments(shape, share=1)
    ours, theirs = (with_gradients(f, reduction="sum") for f in (tm.linear_cross_entropy, stock))
    assert_close(run(ours, "cpu", *given), run(theirs, "cpu", *given))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocasts", [False, True])
def test_half_types(dtype, autocasts):
    *reals, target = arguments()
    reals = [each.to(dtype).to(torch.float32 if autocasts else dtype) for each in reals]
    with torch.autocast("cpu", dtype, enabled=autocasts):
        found = run(with_gradients(tm.linear_cross_entropy), "cpu", *reals, target)
    expected = run(with_gradients(stock), "cpu", *(each.double() for each in reals), target)
    assert_close(found, [each.to(reals[0].dtype) for each in expected], atol=0.02, rtol=0.02)


def test_backward_twice_and_for_some_arguments_only():
    x, weight, _, target = arguments()
    (expected,) = torch.autograd.grad(stock(x, weight.requires_grad_(), target), weight)
    loss = tm.linear_cross_entropy(x, weight, target)
    found = [torch.autograd.grad(loss * n, weight, retain_graph=True)[0] for n in (2, 3)]
    assert_close(found, [expected * 2, expected * 3])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, weight, create_graph=True)


@pytest.mark.parametrize("size", [None, 40])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.slow
def test_it_compiles_once_as_one_graph(size, reduction):
    compiled = torch.compile(tm.linear_cross_entropy, fullgraph=True, dynamic=True)
    ours, theirs = (with_gradients(f, size=size, reduction=reduction) for f in (compiled, stock))
    for shape, stance in (((3, 9), "default"), ((4, 7), "fail_on_recompile")):
        given = arguments(shape)
        with torch.compiler.set_stance(stance):
            assert_close(run(ours, "cpu", *given), run(theirs, "cpu", *given))


def test_it_holds_only_a_chunk_of_logits(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNKS", dict.fromkeys(chunks.CHUNKS, (50_000, 1)))
    x, weight = torch.randn(2000, 4, requires_grad=True), torch.randn(500, 4, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        tm.linear_cross_entropy(x, weight, torch.randint(500, (2000,))).backward()
    assert max(each.self_cpu_memory_usage for each in profile.events()) == 50_000 * 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"label_smoothing": 1.5}, RuntimeError, "label_smoothing must be between 0 and 1"),
        ({"size": 1}, RuntimeError, "mask selects 2 rows, but size is 1"),
        ({"target": torch.tensor([0, 4])}, IndexError, "target 4 is out of bounds for 4 classes"),
        ({"target": torch.tensor([0, -1])}, IndexError, "target -1 is out of bounds"),
        ({"target": torch.tensor([0])}, RuntimeError, r"target must have shape \[2\]"),
        ({"target": torch.ones(2)}, RuntimeError, "class indices"),
        (
            {"target": torch.ones(2, 4)},
            RuntimeError,
            "need torch.nn.functional.linear_cross_entropy",
        ),
        (
            {"linear_weight": torch.ones(4, 2, 3)},
            RuntimeError,
            "needs torch.nn.functional.linear_cr",
        ),
        ({"weight": torch.ones(3)}, RuntimeError, r"weight must have shape \[4\]"),
        ({"weight": torch.ones(4, requires_grad=True)}, RuntimeError, "no derivative for weight"),
        ({"softcap": 0}, RuntimeError, "softcap must be positive"),
        ({"scale": math.nan}, RuntimeError, "scale must be finite"),
        ({"dtype": torch.int64}, RuntimeError, "dtype must be floating"),
        ({"linear_weight": torch.ones(4, 2)}, RuntimeError, r"must be \[..., H\] and"),
        ({"linear_bias": torch.ones(1)}, RuntimeError, r"linear_bias must have shape \[4\]"),
        ({"input": torch.ones(2, 3).double()}, RuntimeError, "one floating dtype"),
    ],
)
def test_errors(change, error, message):
    given = {
        "input": torch.ones(2, 3),
        "linear_weight": torch.ones(4, 3),
        "target": torch.arange(2),
    }
    with pytest.raises(error, match=message):
        tm.linear_cross_entropy(**given | change)
