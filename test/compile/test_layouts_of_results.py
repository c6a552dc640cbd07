"""A rule says where the elements of its result lie, and padding reaches nothing."""

import inspect
import typing

import comparison
import pytest
import torch
from masked_code import arguments, assert_like_eager, function_of

import torchmask
from torchmask._compile.operators import table
from torchmask._compile.operators.context import Result
from torchmask._compile.operators.layout import Padded

aten = torch.ops.aten


@pytest.mark.parametrize(
    "body",
    [
        "return x[e][1:].exp().sum(),",
        "s = x[e]; return (s[:-1] - 0.9 * s[1:].detach()).square().sum(),",
        "s = x[m].flip(0); return at_each_position(s.tanh() + torch.ones_like(s)),",
        "s = torch.cat([x[m], y[m]])[1:]; return torch.var_mean(s, 0), s.prod(0)",
    ],
)
def test_operators_that_hand_a_layout_on(body):
    with comparison.poisoned_padding():
        assert assert_like_eager(body)


@pytest.mark.parametrize("divisor", ["m.sum()", "len(i[m])", "i[m].sum() + m.sum()"])
def test_dividing_nothing_by_zero(divisor):
    body = f"return (i[m] // ({divisor})).sum(), (i[m] % ({divisor})).sum(), x.sum()"
    assert assert_like_eager(body)


def test_an_operator_with_a_known_shortcut_for_nothing_is_right_for_any_count():
    assert assert_like_eager("return torch.trapezoid(x[e]), torch.trapezoid(x[e], x[e].exp())")


@pytest.mark.parametrize("source", ["x[e][None, None]", "x[m][None]"])
def test_what_needs_elements_fails_on_nothing(source):
    function = function_of(f"return F.interpolate({source}, size=5, mode='linear').sum(),")
    compiled = torchmask.compile(function, backend="aot_eager", static=True)
    with pytest.raises(RuntimeError, match="torchmask: "):
        compiled(*arguments(0))


def test_a_fractional_correction_keeps_float64_precision():
    function = function_of("return (x[e] * 2).var(correction=0.3)")
    torchmask.verify(function, backend="aot_eager", rtol=1e-12, atol=0)(*arguments())


def test_a_slice_may_meet_a_tensor_of_fixed_size():
    function = function_of("return (x[m][1:] * w).sum()")
    torchmask.verify(function, backend="aot_eager", static=True)(*arguments(4, trains=True))


def test_the_type_of_each_rule_rules_out_a_bare_tensor():
    """mypy checks a rule against its annotation, but lets Any through."""
    rules = [row["rule"] for row in table.ROWS.values() if "rule" in row]
    functions = (x if inspect.isfunction(x) else type(x).__call__ for x in rules)
    returned = {typing.get_type_hints(each)["return"] for each in functions}
    assert returned <= {Result, Padded, list[Padded], type(None)}


def test_a_bare_tensor_is_refused_all_the_same(monkeypatch):
    monkeypatch.setitem(table.ROWS, aten.exp, {"rule": lambda cx, x: x.data.exp()})
    function = function_of("return x[m].exp().sum()")
    with pytest.raises(RuntimeError, match="must return Padded, and not"):
        torchmask.compile(function, backend="aot_eager", static=True)(*arguments())


def test_poisoned_padding_shows_up_a_rule_that_reads_it(monkeypatch):
    monkeypatch.setitem(table.ROWS[aten.sum], "rule", lambda cx, x: Padded.whole(x.data.sum()))
    function, calls = function_of("return (x[m] * 2).sum()"), [arguments()]
    torchmask.verify(function, backend="aot_eager")(*calls[0])  # the padding happens to be 0
    with pytest.raises(AssertionError, match="it is nan"):
        comparison.verdict_on(function, calls, backend="aot_eager")
