"""accelerate() against stock PyTorch: the same results, and the same errors."""

import contextlib
import threading
import warnings

import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchmask

DTYPES = [torch.float32] * 6 + [
    *(torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.bool),
    *(torch.uint8, torch.int32, torch.int64, torch.uint16, torch.float8_e4m3fn),
]
NUMBERS = [0, 1, -1, True, 2.5, -0.0, 300, -1e9, 1e300, 2**63, 2**70, 1j, float("-inf")]
SIZES = st.sampled_from([2, 3, 2, 3, 1, 4, 1, 5, 2, 3, 0])
RARELY = st.sampled_from([False] * 9 + [True])


@st.composite
def makers(draw, shape, dtype):
    """A function that makes the same tensor, in the same odd layout, each time it is called."""
    order = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 1, 1, 2, 0])) for _ in shape]
    strides, reach = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = reach * steps[dim]
        reach *= max(shape[dim] * steps[dim], 1)
    seed, with_gradient = draw(st.integers(0, 99)), draw(st.booleans())
    is_mask = dtype in (torch.bool, torch.uint8)

    def make(leaves):
        data = torch.randn(reach, generator=torch.Generator().manual_seed(seed))
        data = (data > 0 if is_mask else data * 9).to(dtype)
        tensor = data.as_strided(shape, strides)
        if with_gradient and (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1:
            leaves.append(data.requires_grad_())
            tensor = data.clone().as_strided(shape, strides)
        return tensor

    return make


@st.composite
def broadcastable(draw, shape):
    if draw(st.booleans()):
        return shape
    kept = shape[draw(st.integers(0, len(shape))) :]
    return [draw(st.sampled_from([size, size, size, 1, 1, 3])) for size in kept]


CALLS = {
    "masked_select": lambda x, mask, _: torch.masked_select(x, mask),
    "masked_scatter": lambda x, mask, value: x.masked_scatter(mask, value),
    "masked_scatter_": lambda x, mask, value: x.masked_scatter_(mask, value),
    "masked_fill": lambda x, mask, value: torch.masked_fill(x, mask, value),
    "masked_fill_": lambda x, mask, value: x.masked_fill_(mask, value),
    "where": lambda x, mask, value: torch.where(mask, x, value),
    "x[mask]": lambda x, mask, _: x[mask],
    "x[mask] = value": lambda x, mask, value: x.__setitem__(mask, value) or x,
}


@st.composite
def operands(draw, name):
    shape = draw(st.lists(SIZES, max_size=4))
    dtype = draw(st.sampled_from(DTYPES))
    leading = draw(st.integers(min(1, len(shape)), len(shape)))
    mask_shape = shape[:leading] if "[" in name else draw(broadcastable(shape))
    mask = draw(makers(mask_shape, torch.uint8 if draw(RARELY) else torch.bool))
    if "scatter" in name:
        value_shape = [draw(st.sampled_from([60, 60, 2])), 3]
    elif "fill" in name:
        value_shape = [1] if draw(RARELY) else []
    elif "[" in name:
        value_shape = draw(broadcastable([int(mask([]).sum()), *shape[leading:]]))
    else:
        value_shape = draw(broadcastable(shape))
    value = draw(makers(value_shape, draw(st.sampled_from([dtype] * 40 + DTYPES))))
    if "scatter" not in name and draw(st.sampled_from([False, False, True])):
        number = draw(st.sampled_from(NUMBERS))
        value = lambda _: number  # noqa: E731
    x = draw(makers(draw(broadcastable(shape)) if draw(RARELY) else shape, dtype))
    return (value, mask, x) if name == "where" and draw(RARELY) else (x, mask, value)


def outcome(call, operand_makers, context):
    """Everything that a caller can observe."""
    leaves = []
    arguments = [make(leaves) for make in operand_makers]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "where received a uint8")  # given once in a process
        try:
            with context:
                result = call(*arguments)
        except Exception as error:
            return {"error": (type(error), str(error))}
    seen = {
        "layout": (result.dtype, result.shape, result.stride(), result.requires_grad),
        "identity": (result is arguments[0], result._is_view()),
        "bits": result.detach().flatten().clone(memory_format=torch.contiguous_format),
        "warnings": [str(each.message) for each in caught],
    }
    seen["bits"] = seen["bits"].as_strided([result.numel()], [1]).view(torch.uint8).tolist()
    if result.requires_grad:
        generator = torch.Generator().manual_seed(0)
        upstream = torch.randn(result.shape[::-1], generator=generator)
        if call is CALLS["where"]:  # the sum for a broadcast branch may be taken in another order
            upstream = (upstream * 2).round()
        upstream = upstream.to(result.dtype).permute(tuple(reversed(range(result.dim()))))
        try:
            gradients = torch.autograd.grad(result, leaves, upstream, allow_unused=True)
        except RuntimeError as error:  # PyTorch fills an expanded tensor, then fails here
            return {**seen, "error": str(error)}
        seen["gradients"] = [each if each is None else each.tolist() for each in gradients]
    return seen


@pytest.mark.parametrize("name", CALLS)
def test_a_caller_cannot_tell_the_difference(name):
    report = torchmask.accelerate()

    @settings(max_examples=max(250, settings().max_examples))
    @given(operands(name))
    def compare(operand_makers):
        before = report.served[name]
        ours = outcome(CALLS[name], operand_makers, report)
        event("served" if report.served[name] > before else "passed on")
        assert ours == outcome(CALLS[name], operand_makers, contextlib.nullcontext())

    compare()
    assert report.served[name] >= 25, str(report)
    assert report.passed


def operators_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {each.name for each in profile.events()}


MASK = torch.tensor([True, False, True])


@pytest.mark.parametrize(
    ("call", "operator"),
    [
        (lambda x, m: torch.masked_select(input=x, mask=m), "masked_select"),
        (lambda x, m: x.masked_select(m), "masked_select"),
        (lambda x, m: torch.masked_scatter(x, m, source=-x), "masked_scatter"),
        (lambda x, m: x.clone().masked_scatter_(m, -x), "masked_scatter_"),
        (lambda x, m: x.masked_fill(value=7, mask=m), "masked_fill"),
        (lambda x, m: x.clone().masked_fill_(m, x[0, 0]), "masked_fill_"),
        (lambda x, m: x.where(m, other=-x), "where"),
        (lambda x, m: torch.where(condition=m, input=x, other=0.5), "where"),
        (lambda x, m: torch.where(m, 1, 2.0), "where"),
        (lambda x, m: nn.Parameter(x)[m], "pack"),
        (lambda x, m: (y := x.clone()).__setitem__(m, x[:2]) or y, "unpack_"),
        (lambda x, m: (y := x.clone()).__setitem__(m, x[1]) or y, "unpack_"),
        (lambda x, m: (y := x.clone()).__setitem__(m, 4) or y, "masked_fill_"),
    ],
)
@pytest.mark.parametrize("mode", ["plain", "autocast", "inference"])
def test_every_spelling_reaches_torchmask(device, call, operator, mode):
    x, mask = torch.randn(3, 3, device=device), MASK.to(device)
    with (
        torch.autocast(device, enabled=mode == "autocast"),
        torch.inference_mode(mode == "inference"),
    ):
        expected = call(x, mask)
        with torchmask.accelerate() as report:
            assert f"torchmask::{operator}" in operators_run_by(lambda: call(x, mask))
            torch.testing.assert_close(call(x, mask), expected, rtol=0, atol=0)
    assert not report.passed


class Subclass(torch.Tensor):
    pass


def shift_onto_itself(x):
    x = x.flatten()
    return x[1:4].masked_scatter_(MASK, x[:3])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: x.as_subclass(Subclass)[MASK], "subclass"),
        (lambda x: torch.where(MASK, x, -x, out=torch.empty(3, 3)), "out="),
        (lambda x: x[MASK, 1:], "mixed indices"),
        (lambda x: x[:, MASK], "mixed indices"),
        (lambda x: torch.where(MASK, x.half(), -1e9), "rejects"),
        (lambda x: x.half().masked_fill(MASK, -1e9), "rejects"),
        (lambda x: x.masked_scatter(MASK, x[0]), "rejects"),
        (lambda x: x.__setitem__(MASK, 2**63), "beyond int64"),
        (lambda x: x.masked_fill(MASK.byte(), 0), "not bool"),
        (lambda x: x.to("meta").masked_fill(MASK.to("meta"), 0).shape, "device"),
        (lambda x: x.to_sparse()[MASK], "sparse"),
        (shift_onto_itself, "share memory"),
        (lambda x: torch.vmap(lambda row: row.masked_fill(MASK, 0))(x), "torch.func"),
        (lambda x: torch.func.grad(lambda y: y[MASK].sum())(x), "torch.func"),
        (lambda x: torch.jit.trace(lambda y: y[MASK], x)(x), "tracing"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_is_passed_on_is_reported(call, reason):
    def run():
        try:
            return repr(call(torch.arange(9.0).view(3, 3)))
        except (RuntimeError, ValueError) as error:
            return f"{type(error)}: {error}"

    with torchmask.accelerate() as report:
        result = run()
    assert result == run()
    assert any(reason in why for _, why in report.passed), str(report)


def test_cuda_tensors_are_passed_on_by_a_build_without_cuda(monkeypatch):
    monkeypatch.setitem(torchmask._library.BUILD_INFO, "cuda", None)
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(3, device="cuda")
    assert not torchmask._library.has_kernels(x)
    assert torchmask._library.has_kernels(MASK)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("built", "card", "served"),
    [
        (["sm_80", "sm_90", "compute_90"], (7, 5), False),
        (["sm_80", "sm_90", "compute_90"], (8, 9), True),
        (["sm_80", "sm_90", "compute_90"], (12, 0), True),
        (["sm_86"], (9, 0), False),
    ],
)
def test_a_card_that_the_build_has_no_code_for_is_passed_on(monkeypatch, built, card, served):
    library = torchmask._library
    monkeypatch.setitem(library.BUILD_INFO, "cuda_architectures", built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(library, "_has_code_for", library._has_code_for.__wrapped__)
    with torchmask.accelerate() as report:
        assert torch.where(MASK.cuda(), 1, 0).tolist() == [1, 0, 1]
    assert bool(report.served) == served


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("an internal assert"),
        RuntimeError("where: CUDA error: invalid configuration"),
        torch.OutOfMemoryError("CUDA out of memory"),
        KeyError("a bug"),
    ],
    ids=repr,
)
def test_an_error_that_is_not_about_the_arguments_gets_through(monkeypatch, error):
    def broken(*_):
        raise error

    monkeypatch.setattr(torchmask._ops.blend, "where", broken)
    with pytest.raises(type(error)) as caught, torchmask.accelerate():
        torch.where(MASK, 1, 0)
    assert caught.value is error


def test_a_result_that_does_not_fit_is_not_tried_again():
    column, row = torch.ones(1, 1).expand(2**27, 1), torch.tensor([True]).expand(2**27)
    with pytest.raises(torch.OutOfMemoryError, match=r"^where: "), torchmask.accelerate():
        torch.where(row, column, 0)


@pytest.mark.parametrize("nbytes", [0, 4])
def test_a_storage_that_is_too_small_is_not_left_for_pytorch_to_read(nbytes):
    x = torch.ones(3)
    x.untyped_storage().resize_(nbytes)
    with pytest.raises(RuntimeError, match="the storage of self has"), torchmask.accelerate():
        x[MASK]


def test_the_report_counts_masked_calls_only():
    x = torch.ones(3)
    with torchmask.accelerate() as report:
        x[1:], x[torch.tensor([0])], torch.where(MASK)
        assert str(report) == "no masked calls"
        x[MASK], x[MASK], x[MASK, ...]
    x[MASK]
    assert str(report) == "served      2  x[mask]\npassed      1  x[mask]: mixed indices"


def test_it_nests_and_ends_on_an_exception():
    x = torch.ones(3)
    with pytest.raises(KeyError), torchmask.accelerate() as outer:
        with torchmask.accelerate() as inner, inner:
            x[MASK]
        x.masked_fill(MASK, 0)
        raise KeyError
    x[MASK]
    assert (inner.served, outer.served) == ({"x[mask]": 1}, {"masked_fill": 1})


def test_one_decorator_serves_many_threads_and_no_other():
    report, x = torchmask.accelerate(), torch.ones(3)
    everyone = threading.Barrier(5, timeout=60)

    def select():
        everyone.wait()
        for _ in range(200):
            x[MASK]
        everyone.wait()

    threads = [threading.Thread(target=report(select)) for _ in range(4)]
    for thread in threads:
        thread.start()
    select()
    for thread in threads:
        thread.join()
    assert report.served == {"x[mask]": 800}


def every_call(x):
    y = x.sin().masked_fill(MASK, 2).cos().masked_scatter(MASK, x).sin()
    y[MASK] = torch.where(MASK, x, y)[:2]
    return y[MASK].sin().masked_select(MASK).cos().sum()


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": lambda: create_selective_checkpoint_contexts(
                [torch.ops.aten.where.self, torch.ops.aten.masked_fill.Scalar]
            ),
        },
    ],
    ids=["reentrant", "plain", "selective"],
)
@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpoints_recompute_consistently(options, backward_inside):
    x = torch.randn(3, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(every_call(x), x)
    with torchmask.accelerate() as report:
        loss = checkpoint(every_call, x, **options)
    with report if backward_inside else contextlib.nullcontext():
        loss.backward()
    assert torch.equal(x.grad, expected)
    assert bool(report.served) == ("context_fn" not in options)


def test_vectorized_jacobians_work():
    x = torch.randn(3, 3)
    expected = torch.autograd.functional.hessian(every_call, x)
    ours = torch.autograd.functional.hessian(torchmask.accelerate()(every_call), x, vectorize=True)
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("place", ["around", "with inside", "decorator inside"])
def test_compiled_code_is_left_to_the_compiler(place):
    def step(x):
        return torch.where(MASK, x, 0).masked_fill(~MASK, 3)

    def with_inside(x):
        with torchmask.accelerate():
            return step(x)

    report, x = torchmask.accelerate(), torch.randn(3)
    function = {"around": step, "with inside": with_inside, "decorator inside": report(step)}[place]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with report if place == "around" else contextlib.nullcontext():
        results = [compiled(x)]
        with torch.compiler.set_stance("fail_on_recompile"):
            x[MASK]
            results.append(compiled(x))
    assert all(torch.equal(each, step(x)) for each in results)


def test_an_exported_program_stays_stock():
    class Step(nn.Module):
        def forward(self, x, mask):
            return x.masked_fill(mask, 1)

    with torchmask.accelerate():
        program = torch.export.export(Step(), (torch.randn(3), MASK))
    assert "torchmask" not in program.graph_module.code


@pytest.mark.cuda
def test_an_image_merge_is_captured_and_replayed_with_new_masks():
    text = torch.randn(2, 40, 64, device="cuda", requires_grad=True)
    images = torch.randn(18, 64, device="cuda", requires_grad=True)
    upstream = torch.randn_like(text)

    def new_mask():
        return (torch.randperm(80, device="cuda") < 18).view(2, 40, 1)

    def merge():
        merged = text.masked_scatter(mask, images)
        return merged.detach(), *torch.autograd.grad(merged, (text, images), upstream)

    mask, graph, side = new_mask(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torchmask.accelerate():
        with torch.cuda.stream(side):
            merge()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            captured = merge()
    for _ in range(3):
        mask.copy_(new_mask())
        graph.replay()
        torch.testing.assert_close(captured, merge(), rtol=0, atol=0)
