"""By default nothing is assumed of a count that Python inside the compiled code could observe."""

import contextlib
import math

import comparison
import pytest
import torch

import torchmask

X = torch.arange(1.0, 7.0)
CALLS = [(X, torch.arange(6) < count) for count in (3, 2, 1, 0, 6)]


def compares_two_counts(x, m):
    kept, dropped = x[m], x[~m]
    return kept @ dropped if len(kept) == len(dropped) else dropped.sum()


def compares_two_shapes(x, m):
    kept, dropped = x[m], x[~m]
    return kept.sum() if kept.shape != dropped.shape else dropped.sum()


def asks_after_an_operator_has_assumed(x, m):
    kept = x[m]
    total = kept.logsumexp(0)
    return total + kept[0] if len(kept) else total


def catches(x, m):
    try:
        return x[m].max()
    except RuntimeError:
        return x.new_zeros(())


def first(x, m):
    return x[m][0] * 1


def catches_around_a_call(x, m):
    try:
        return first(x, m)
    except (IndexError, RuntimeError):
        return x.new_zeros(())


def suppresses(x, m):
    result = x.new_zeros(())
    with contextlib.suppress(IndexError):
        result = x[m][1] * 1
    return result


def catches_a_division(x, m):
    kept = x[m]
    try:
        scale = 1 / len(kept)
    except ZeroDivisionError:
        scale = 0.0
    return kept.sum() * scale


def negates_a_count(x, m):
    is_empty = not len(x[m])
    return x.sum() if is_empty else x[m].max()


def compares_an_identity(x, m):
    has_any = bool(len(x[m]))
    return x[m].sum() if has_any is True else x.sum()


def rounds_twice(x, m):
    return x[m].sum() * int(len(x[m]) * 0.7 * 10)


def test_the_identity_of_a_count_is_not_guessed():
    """On one call, since torch.compile guesses too once it has made the size a symbol."""
    torchmask.verify(compares_an_identity, backend="aot_eager")(*CALLS[0])


def test_arithmetic_that_torch_would_regroup_is_not_padded():
    torchmask.verify(rounds_twice, backend="aot_eager")(*CALLS[0])
    with pytest.raises(RuntimeError, match="Combine the constants"):
        torchmask.compile(rounds_twice, backend="aot_eager", static=True)(*CALLS[0])


@pytest.mark.parametrize(
    "function",
    [
        negates_a_count,
        compares_two_counts,
        compares_two_shapes,
        asks_after_an_operator_has_assumed,
        catches,
        catches_around_a_call,
        suppresses,
        catches_a_division,
    ],
)
def test_it_keeps_its_graph_break(function):
    verifier = torchmask.verify(function, backend="aot_eager")
    for arguments in CALLS:
        verifier(*arguments)


ARITHMETIC = [
    (lambda x, m: x * (1 / len(x[m])), ZeroDivisionError),
    (lambda x, m: x * (7 % len(x[m])), ZeroDivisionError),
    (lambda x, m: x * len(x[m]) ** -1, ZeroDivisionError),
    (lambda x, m: x * math.sqrt(len(x[m]) - 1), ValueError),
]


@pytest.mark.parametrize(("function", "error"), ARITHMETIC)
def test_arithmetic_that_can_fail_raises_pythons_error(function, error):
    compiled = torchmask.compile(function, backend="aot_eager")
    torch.testing.assert_close(compiled(*CALLS[0]), function(*CALLS[0]))
    with pytest.raises(Exception, match=r"zero|negative power|domain|nonnegative") as stock:
        torch.compile(function, backend="aot_eager")(X, X < 0)
    with pytest.raises(stock.type):
        compiled(X, X < 0)
    with pytest.raises(error):
        function(X, X < 0)


@pytest.mark.parametrize("function", [each for each, _ in ARITHMETIC])
def test_under_static_it_fails_an_assert(function):
    compiled = torchmask.compile(function, backend="aot_eager", static=True)
    torch.testing.assert_close(compiled(*CALLS[0]), function(*CALLS[0]))
    with pytest.raises(RuntimeError, match=r"torchmask: (division by zero|math domain error)"):
        compiled(X, X < 0)


def cleans_up(x, m):
    try:
        with torch.no_grad():
            return x[m].sin().sum()
    finally:
        x.add_(0)


def checks_its_shapes(x, m):
    a, b = x[m], x.flip(0)[m]
    assert a.shape == b.shape
    return (a * b).sum() / max(len(a), 1) + math.sqrt(len(a))


@pytest.mark.parametrize("function", [cleans_up, checks_its_shapes])
def test_what_python_cannot_observe_is_still_padded(function):
    assert comparison.verdict_on(function, CALLS, backend="aot_eager") == comparison.PADDED


def test_a_handler_in_a_frame_that_dynamo_does_not_trace():
    """The same inner frame is first compiled for a call that nothing would catch."""

    def head(x, m):
        return x[m][0] * 1

    @torch.compiler.disable(recursive=False)
    def outer(x, m, is_careful):
        if not is_careful:
            return head(x, m)
        try:
            return head(x, m)
        except IndexError:
            return x.new_zeros(())

    compiled = torchmask.compile(lambda *args: outer(*args), backend="aot_eager")
    with pytest.raises(RuntimeError, match="torchmask: an index is out of range"):
        compiled(X, X < 0, False)
    assert compiled(X, X > 2, True) == 3


def test_a_caller_outside_gets_a_runtime_error():
    compiled = torchmask.compile(lambda x, m: x[m][0] * 1, backend="aot_eager")
    try:
        compiled(X, X < 0)
    except RuntimeError as error:
        assert "torchmask: an index is out of range" in str(error)
    else:
        pytest.fail("no error")
