"""torchmask.verify finds each kind of difference, and raises no false alarm."""

import collections
import copy
import dataclasses
import logging
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchmask

X, MASK = torch.arange(1.0, 7.0).requires_grad_(), torch.arange(6) % 2 == 0


def verify(function, **options):
    return torchmask.verify(function, **{"backend": "aot_eager"} | options)


def off(by):
    """0 in eager code."""
    return by if torch.compiler.is_compiling() else 0


class Counting(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.linear, self.by = nn.Linear(6, 2), by
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1 + off(self.by)
        return self.linear(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, {"b": x + off(0.5)}), r"result\[1\]\['b'\] differs in 6 of 6 .* up to 0.5"),
        (lambda x: x + off(1) * (x - x.detach()), r"the gradient of args\[0\] differs"),
        (lambda x: x + (x - x.detach()).roll(off(1)), r"the gradient of args\[0\] differs"),
        (lambda x: x.detach().add_(off(2)).sum() * 0, r"args\[0\] differs .* up to 2"),
        (lambda x: x[off(1) :] * 1, "result has shape"),
        (lambda x: x.double() if off(1) else x * 1, "result has dtype"),
        (lambda x: x.long() * 10**9 + off(1), "up to 1:"),
        (lambda x: x * (torch.nan if off(1) else 1), "it is nan"),
        (lambda x: [x] * (2 - off(1)), r"result\[1\] is missing"),
        (lambda x: (x * 1, "ab"[off(1)]), "is 'b', but should be 'a'"),
        (lambda x: x[torch.tensor([off(9)])], "compiled code raises IndexError"),
        (lambda x: x[torch.tensor([9 - off(9)])], "compiled code raises no error"),
    ],
)
def test_a_difference_is_named(function, message):
    with pytest.raises(AssertionError, match=message):
        verify(function)(X)


def test_buffers_of_a_module_and_of_one_among_the_arguments():
    with pytest.raises(AssertionError, match=r"self\.calls differs"):
        verify(Counting(1))(X)
    with pytest.raises(AssertionError, match=r"kwargs\['model'\]\.calls differs"):
        verify(lambda x, model: model(x))(X, model=Counting(1))


def test_tolerances():
    def close(x):
        return x * (1 + off(1e-2))

    verify(close, rtol=0.02, atol=0)(X)
    verify(close, atol=0.1)(X)
    with pytest.raises(AssertionError):
        verify(close)(X)
    with pytest.raises(ValueError, match="rtol"):
        verify(close, rtol=-1)


def test_the_callers_objects_and_random_state_stay():
    def step(model, x, log):
        log.append(1)
        model(functional.dropout(x.mul_(2))).sum().backward()

    model, x, log = nn.Sequential(Counting(0), nn.Dropout()), torch.ones(6), []
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    assert verify(step)(model, x, log) is None
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before[:2])
    assert random.getstate() == before[2] and x.sum() == 6 and not log
    assert all(each.grad is None for each in model.parameters())


def test_a_step_that_runs_backward_itself_is_compared_by_grad():
    def step(model, x):
        loss = model(x).sum() * (1 + off(1))
        loss.backward()
        return loss * 0

    with pytest.raises(AssertionError, match=r"args\[0\]\.weight\.grad differs"):
        verify(step)(nn.Linear(6, 2), X.detach())


def test_dropout_agrees_under_inductor():
    torchmask.verify(lambda x, m: functional.dropout(x)[m].sum(), mode="default")(X, MASK)


def test_none_equals_zeros_and_a_count_its_tensor():
    def step(x, unused):
        count = torch.tensor(3) if off(1) else 3
        return x + (0 * unused if off(1) else 0), count

    verify(step)(X, X.detach().requires_grad_())


def test_rounding_is_no_difference():
    def cancels(x):
        return (x.flip(0) if off(1) else x).cumsum(0)[-1] - x.mean() * len(x)

    verify(cancels)(torch.rand(100_000) + 100)

    def under_autocast(x, w):
        return x @ w if off(1) else (x.bfloat16() @ w.bfloat16()).float()

    verify(under_autocast)(torch.randn(8, 64, requires_grad=True), torch.randn(64, 8))


def test_numbers_drawn_for_a_selection_prevent_a_comparison():
    def step(x, m):
        return (x[m] * torch.rand_like(x[m])).sum()

    with pytest.warns(UserWarning, match=r"cannot compare: .*test_verify.py:\d+: random numbers"):
        verify(step, static=True)(X, MASK)
    verify(step)(X, MASK)


def test_an_error_of_both_and_a_refusal_are_raised_as_they_are():
    with pytest.raises(IndexError):
        verify(lambda x, m: x[m][5] * 1)(X, MASK)
    with pytest.raises(RuntimeError, match=r"static=True\):"):
        verify(lambda x, m: x[m], static=True)(X, MASK)


def test_a_crash_of_the_compiler_is_not_agreement():
    def broken(graph, inputs):
        raise KeyError("oops")

    with pytest.raises(AssertionError, match="oops"):
        verify(lambda x, i: x[i], backend=broken)(X, torch.tensor([9]))


def test_it_still_compiles_past_the_recompile_limit():
    verifier = verify(lambda x: x + off(x.dim() > 10), backend="eager")
    for rank in range(11):
        verifier(torch.ones([1] * rank))
    with pytest.raises(AssertionError):
        verifier(torch.ones([1] * 11))


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + off(1)).masked_fill(x > 3, -1e9),
        lambda x: (x / 10 > 0.1) * x + off(0.5),
        lambda x: Slotted(x + off(1)),
        lambda x: {(0, 1): collections.deque([x + off(1)])},
    ],
    ids=["a filler", "a threshold", "slots", "containers"],
)
def test_a_difference_that_could_hide(function):
    with pytest.raises(AssertionError, match="differs"):
        verify(function)(X)


def test_arguments_still_share_their_memory():
    def step(y, z):
        y.add_(1)
        return z + off(1)

    memory = torch.ones(3)
    with pytest.raises(AssertionError, match="it is 3, but should be 2"):
        verify(step, backend="eager")(memory[:], memory[:])


def test_a_module_with_unusual_attributes():
    class Unusual(nn.LazyLinear):
        cls_to_become = None

        def forward(self, x):
            loss = (super().forward(x) + self._average).mean()
            loss.backward()
            return loss

    module = Unusual(2)
    module.log, module._average = logging.getLogger("test_verify"), X[:2] + 1
    assert verify(module)(X.detach()) is None and module.has_uninitialized_params()


def test_results_are_compared_where_eager_code_has_no_backward():
    def overwrites(x, by):
        return x.exp().add_(off(by))

    verify(overwrites, backend="eager")(X, 0)
    with pytest.raises(AssertionError, match="result differs"):
        verify(overwrites, backend="eager")(X, 1)
