"""What accelerate() reaches, how it counts, and how it fits the rest of PyTorch."""

import contextlib
import os
import threading

import pytest
import torch
from support import no_sync, python, with_torchscript
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchmask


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
        (lambda x: torch.where(MASK, x, -x, out=torch.empty(3, 3)), "out="),
        (lambda x: x[MASK, torch.tensor([0])], "mixed indices"),
        (lambda x: x[:, MASK], "mixed indices"),
        (lambda x: x.half().masked_fill(MASK, -1e9), "rejects"),
        (lambda x: x.masked_scatter(MASK, x[0]), "rejects"),
        (lambda x: x.masked_fill(MASK.byte(), 0), "not bool"),
        (lambda x: x.to("meta").masked_fill(MASK.to("meta"), 0).shape, "device"),
        (lambda x: x.to_sparse()[MASK], "sparse"),
        (shift_onto_itself, "share memory"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_is_passed_on_is_reported(call, reason):
    def run():
        try:
            return call(torch.arange(9.0).view(3, 3))
        except (RuntimeError, ValueError) as error:
            return f"{type(error)}: {error}"

    with torchmask.accelerate() as report:
        result = run()
    assert repr(result) == repr(run())
    assert [(reason in why, n) for (_, why), n in report.passed.items()] == [(True, 1)], str(report)
    assert not report.served


def in_a_mode(x):
    with FlopCounterMode(display=False):
        return x.masked_fill(MASK, 0)


def gradient_of_clamp(x):
    return torch.autograd.grad(x.requires_grad_().clamp(2, 5).sum(), x)[0]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: x.as_subclass(Subclass)[MASK].as_subclass(torch.Tensor), "x[mask]"),
        (lambda x: x[MASK, 1:], "x[mask]"),
        (lambda x: x.index_put((MASK,), x[:2], accumulate=True), "x[mask] = value"),
        (lambda x: torch.vmap(lambda row: row.masked_fill(MASK, 0))(x), "masked_fill"),
        (lambda x: torch.func.vjp(lambda y: y[MASK], x)[0], "x[mask]"),
        (lambda x: torch.func.functionalize(lambda y: torch.where(MASK, y, 1))(x), "where"),
        pytest.param(
            lambda x: torch.jit.trace(lambda y: y[MASK], x, check_trace=False) and x,
            "x[mask]",
            marks=with_torchscript,
        ),
        (lambda x: checkpoint(torch.masked_select, x, MASK, use_reentrant=False), "masked_select"),
        (in_a_mode, "masked_fill"),
        (gradient_of_clamp, "where"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_call_from_within_pytorch_is_served_once(call, name):
    x = torch.arange(9.0).view(3, 3)
    with torchmask.accelerate() as report:
        result = call(x.clone())
    assert torch.equal(result, call(x))
    assert (report.served, report.passed) == ({name: 1}, {})


def test_a_backward_pass_in_a_block_is_served_on_autograds_threads(device):
    x = torch.randn(3, 3, device=device, requires_grad=True)
    loss = x.masked_fill(MASK.to(device), 0).sum()
    with torchmask.accelerate() as report:
        loss.backward()
    assert report.served == {"masked_fill": 1}


def test_the_backward_of_a_served_call_is_ours_outside_the_block(device):
    x, mask = torch.randn(3, 3, device=device, requires_grad=True), MASK.to(device)
    loss = torchmask.accelerate()(every_call)(x, mask)
    with no_sync(device):
        ran = operators_run_by(loss.backward)
    stock = ("where", "masked_fill", "masked_select", "masked_scatter", "index", "_index_put_impl_")
    assert not ran & {f"aten::{name}" for name in stock}


def test_attention_keeps_its_fast_path():
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad(), torchmask.accelerate():
        assert "aten::_native_multi_head_attention" in operators_run_by(lambda: attention(x, x, x))


def test_higher_order_operators_work():
    x = torch.randn(3)
    with torchmask.accelerate():
        assert torch.equal(torch.cond(x.sum() < 99, torch.sin, torch.cos, (x,)), x.sin())


def test_importing_overrides_nothing():
    dump = "torch._C._dispatch_dump('aten::where.self')"
    code = f"import torch, torchmask; print('intercept' in {dump})"
    entered = code.replace("print", "torchmask.accelerate().__enter__(); print")
    assert [python("-c", each).stdout for each in (code, entered)] == ["False\n", "True\n"]


def test_blocks_may_end_out_of_order():
    first, second, x = torchmask.accelerate(), torchmask.accelerate(), torch.ones(3)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    x[MASK]
    second.__exit__(None, None, None)
    x[MASK]
    assert (first.served, second.served) == ({}, {"x[mask]": 1})


def test_a_build_without_cuda_has_no_kernels_for_it(monkeypatch):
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
def test_which_cards_a_build_has_kernels_for(monkeypatch, built, card, served):
    library = torchmask._library
    monkeypatch.setitem(library.BUILD_INFO, "cuda_architectures", built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(library, "_has_code_for", library._has_code_for.__wrapped__)
    assert library.has_kernels(MASK.cuda()) == served


@pytest.mark.cuda
@pytest.mark.skipif("TORCHMASK_STAND_IN" not in os.environ, reason="needs a launch that fails")
def test_a_card_that_the_build_has_no_code_for_is_passed_on(monkeypatch):
    mask = MASK.cuda()
    monkeypatch.setenv("TORCHMASK_STAND_IN_LAUNCH_ERROR", "209")
    with torchmask.accelerate() as report:
        assert torch.where(mask, 1, 0).tolist() == [1, 0, 1]
        monkeypatch.setenv("TORCHMASK_STAND_IN_LAUNCH_ERROR", "9")
        with pytest.raises(RuntimeError, match="where: CUDA error"):
            torch.where(mask, 1, 0)
    assert report.passed == {("where", "a device with no kernels"): 1}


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
        x[MASK], x[MASK], x[None][:, MASK]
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


def every_call(x, mask=MASK):
    y = x.sin().masked_fill(mask, 2).cos().masked_scatter(mask, x).sin()
    y[mask] = torch.where(mask, x, y)[:2]
    y[~mask] = 0.5
    return y[mask].sin().masked_select(mask).cos().sum()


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
@pytest.mark.parametrize("inside", ["forward", "backward", "forward and backward"])
def test_checkpoints_recompute_consistently(options, inside):
    x = torch.randn(3, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(every_call(x), x)
    report = torchmask.accelerate()
    with report if "forward" in inside else contextlib.nullcontext():
        loss = checkpoint(every_call, x, **options)
    with report if "backward" in inside else contextlib.nullcontext():
        loss.backward()
    assert torch.equal(x.grad, expected)
    assert {"masked_scatter", "x[mask]", "x[mask] = value"} <= set(report.served)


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
@pytest.mark.parametrize("by_index", [False, True])
def test_an_image_merge_is_captured_and_replayed_with_new_masks(by_index):
    text = torch.randn(2, 40, 64, device="cuda", requires_grad=True)
    images = torch.randn(18, 64, device="cuda", requires_grad=True)
    upstream = torch.randn_like(text)

    def new_mask():
        return (torch.randperm(80, device="cuda") < 18).view(2, 40, 1)

    def merge():
        merged = text.clone() if by_index else text.masked_scatter(mask, images)
        if by_index:
            merged[mask[..., 0]] = images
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
