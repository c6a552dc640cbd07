"""What a call writes, and its grad mode, count however the call is spelled."""

import comparison
import pytest
import torch
from branching import calls, each_of, masks, refusal_of
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchmask

WRITES = {
    "a flag": lambda x: functional.relu(x, inplace=True),
    "a flag by position": lambda x: functional.hardtanh(x, -0.1, 0.1, True),
    "out": lambda x: torch.neg(x, out=x),
    "data": lambda x: x.data.mul_(2),
    "a list": lambda x: torch._foreach_add_([x], 1),
    "an initializer": lambda x: torch.nn.init.constant_(x, 3),
    "statistics": lambda x: functional.batch_norm(x.expand(2, 6) * 2, x, x.exp(), training=True),
    "a renorm": lambda x: functional.embedding(torch.zeros(1).long(), x[None], max_norm=0.1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_reduction_reads_what_was_selected(write):
    def step(x, m):
        kept = x[m]
        write(x)
        return kept.sum()

    given = [(x.detach(), m) for x, m in calls()[:2]]
    assert comparison.verdict_on(step, given, backend="aot_eager") == comparison.PADDED


@pytest.mark.parametrize("write", list(WRITES.values())[:4], ids=list(WRITES)[:4])
def test_a_write_through_a_copy_that_is_a_view_for_one_row(write):
    def step(x, m):
        kept = x[m]
        write(kept.t().contiguous())
        return kept.sum()

    given = [(torch.randn(6, 4).double(), mask) for mask in masks()]
    assert comparison.verdict_on(step, given, backend="aot_eager") == comparison.BROKEN
    assert "a view if one position is selected" in refusal_of(step, *given[0])


def test_such_a_write_is_fine_if_nothing_else_reads_the_source():
    def step(x, m):
        return x[m].t().contiguous().relu_().sum()

    given = [(torch.randn(6, 4).double(), mask) for mask in masks()]
    verdict = comparison.verdict_on(step, given, backend="aot_eager", static=True)
    assert verdict == comparison.PADDED


def clamps_under_no_grad(logits, target):
    with torch.no_grad():
        logits.clamp_(-1, 1)
    return functional.cross_entropy(logits, target)


def takes_a_view_under_no_grad(logits, target):
    with torch.no_grad():
        frozen = logits.view(logits.shape)
    return functional.cross_entropy(logits + frozen, target)


def detaches_in_place_later(logits, target):
    losses = functional.cross_entropy(logits, target, reduction="none")
    total = losses.sum()
    losses.detach_()
    return total


@each_of(clamps_under_no_grad, takes_a_view_under_no_grad, detaches_in_place_later)
def test_a_head_follows_the_grad_mode(function):
    def step(hidden, weight, target):
        return function(functional.linear(hidden, weight), target)

    hidden, weight = (torch.randn(n, 4).double().requires_grad_() for n in (8, 256))
    target = torch.tensor([1, -100] * 4)
    torchmask.verify(step, backend="aot_eager", head_capacity=4)(hidden, weight, target)


def test_a_head_whose_weight_is_written_before_backward():
    def step(hidden, weight, target):
        loss = functional.cross_entropy(hidden @ weight.T, target)
        weight.data.clamp_(-0.5, 0.5)
        return loss

    hidden, weight = (torch.randn(n, 4).double().requires_grad_() for n in (8, 256))
    report = torchmask.explain(step, backend="aot_eager", head_capacity=4)(
        hidden, weight, torch.tensor([1, -100] * 4)
    )
    assert not report.rewritten and "written afterwards" in report.hints[0].reason


def test_a_head_keeps_the_error_for_a_write_to_what_backward_needs():
    def step(hidden, weight, target):
        return functional.cross_entropy((hidden @ weight.T).tanh().mul_(3), target)

    hidden, weight = (torch.randn(n, 4).requires_grad_() for n in (8, 256))
    compiled = torchmask.compile(step, backend="aot_eager", head_capacity=4)
    with pytest.raises(RuntimeError, match="inplace operation"):
        compiled(hidden, weight, torch.tensor([1, -100] * 4)).backward()


@pytest.mark.parametrize("finish", [lambda x: x, torch.tanh], ids=["one loss", "a program"])
def test_a_head_of_no_labels_has_zero_gradients_though_its_loss_is_nan(finish):
    def step(hidden, weight, target):
        total = functional.cross_entropy(finish(hidden @ weight.T), target, reduction="sum")
        return total / (target != -100).sum()

    hidden, weight = (torch.randn(n, 4).double().requires_grad_() for n in (8, 256))
    given = hidden, weight, torch.full((8,), -100)
    assert torchmask.explain(step, backend="aot_eager", head_capacity=4)(*given).rewritten
    torchmask.verify(step, backend="aot_eager", head_capacity=4)(*given)


def test_a_head_whose_classes_all_weigh_nothing_has_eager_codes_nans():
    def step(hidden, weight, target):
        return functional.cross_entropy(hidden @ weight.T, target, weight.new_zeros(256))

    hidden, weight = (torch.randn(n, 4).double().requires_grad_() for n in (8, 256))
    torchmask.verify(step, backend="aot_eager", head_capacity=8)(hidden, weight, torch.arange(8))


def test_enable_grad_records_nothing_for_a_caller_in_inference_mode():
    def step(x, m):
        with torch.enable_grad():
            return x[m].sum()

    x, m = calls()[0]
    with torch.inference_mode():
        assert not torchmask.compile(step, backend="aot_eager")(x, m.clone()).requires_grad


def test_a_source_that_is_detached_in_place_after_its_selection():
    def step(x, m):
        kept = (doubled := x * 2)[m]
        doubled.detach_()
        return kept.sum() + x.sum()

    assert comparison.verdict_on(step, calls()[:1], backend="aot_eager") == comparison.PADDED


@pytest.mark.parametrize("static", [False, True])
def test_inference_mode_inside_the_compiled_code(static):
    @torch.inference_mode()
    def step(x, m):
        with torch.enable_grad():
            return x[m].mean(), x[m][1:].sum()

    verdict = comparison.verdict_on(step, calls(), backend="aot_eager", static=static)
    assert verdict == comparison.PADDED
    assert not torchmask.compile(step, backend="aot_eager", static=static)(*calls()[0])[
        0
    ].requires_grad


def test_a_checkpoint_whose_selection_is_empty():
    def step(x, weight, m):
        return checkpoint(lambda x: (x[m] @ weight).sin(), x, use_reentrant=False)

    x, weight = (torch.randn(n, 4).double().requires_grad_() for n in (6, 4))
    given = [(x, weight, mask) for mask in masks()[:2]]
    assert comparison.verdict_on(step, given, backend="aot_eager") == comparison.BROKEN


@pytest.mark.parametrize("static", [False, True])
def test_an_assignment_of_another_dtype_is_an_error(static):
    def step(x, m):
        y = torch.zeros(6, dtype=torch.int64)
        y[m] = x[m] * 10
        return y

    with pytest.raises(RuntimeError, match="dtype"):
        torchmask.compile(step, backend="aot_eager", static=static)(torch.rand(6), masks()[0])
