"""A check that raises becomes an assert, and a message is issued once or left out.

PYTEST_DONT_REWRITE, since the asserts of these programs are under test.
"""

import contextlib
import logging
import warnings

import pytest
import torch
from branching import assert_static, calls, compiled, each_of, masks, place_of, refusal_of, vector

import torchmask

LOGGER = logging.getLogger("test_branches")
WORDS = "too many are set"


def raises(x, m):
    if m.sum() > 3:
        raise ValueError(f"too many are set: {m.sum().item():d} of {x[m].tolist()}")
    return x


def asserts(x, m):
    assert m.sum() <= 3, f"too many are set: {m}"
    return x


def raises_on_a_count(x, m):
    s = x[m]
    if len(s) <= 3:
        return s.sum()
    raise ValueError(WORDS)


def raises_on_two_counts(x, m):
    s, t = x[m], x[m & (m.cumsum(0) <= 3)]
    if len(s) != len(t):
        raise ValueError("too many are set")
    return s @ t


def _fail(words):
    raise RuntimeError(words)


def raises_in_a_helper(x, m):
    y = x * 2
    if m.sum() <= 3:
        y += 1
    else:
        y.zero_()
        _fail("too many are set")
    return y


def raises_on_a_conjunction(x, m):
    if m.any() and m.sum() > 3:
        raise ValueError("too many are set")
    return x


def uses_torchs_assert(x, m):
    torch._assert(m.sum() <= 3, "too many are set")
    if m.sum() > 6:
        torch._assert(False, f"impossible: {x[m][0].tolist()}")
    return x


@contextlib.contextmanager
def _cleaning_up():
    try:
        yield
    finally:
        pass


def raises_past_other_handlers(x, m):
    try:
        with _cleaning_up(), torch.no_grad():
            return raises(x, m) * 2
    except (KeyError, torch.OutOfMemoryError):
        return x


@each_of(
    *(raises, asserts, raises_on_a_count, raises_on_two_counts, raises_in_a_helper),
    *(raises_on_a_conjunction, uses_torchs_assert, raises_past_other_handlers),
)
def test_a_check_fails_with_the_users_words(function):
    assert_static(function, calls()[:-1])
    with pytest.raises(RuntimeError, match=WORDS):
        compiled(function)(vector(), masks()[-1])


def test_a_check_needs_no_pass():
    step = compiled(raises, backend="eager")
    assert torch.equal(step(vector(), masks()[0]), vector())
    with pytest.raises(RuntimeError, match=f"ValueError: {WORDS}: ... of"):
        step(vector(), masks()[-1])


def caught(x, m):
    try:
        return raises(x, m)
    except (KeyError, ValueError):
        return -x


def caught_by_a_bare_clause(x, m):
    try:
        return raises_in_a_helper(x, m)
    except:  # noqa: E722
        return -x


def suppressed(x, m):
    with contextlib.suppress(AssertionError):
        return asserts(x, m)
    return -x


@each_of(caught, caught_by_a_bare_clause, suppressed)
def test_an_error_that_would_be_caught_is_refused(function):
    assert "could catch" in refusal_of(function)


def test_an_error_that_is_caught_on_its_own_side_is_no_check():
    def step(x, m):
        if m.any():
            try:
                _fail("caught at once")
            except RuntimeError:
                x = x * 2
        return x

    assert_static(step)


def logs(x, m):
    LOGGER.warning("always %s", "said")
    logging.getLogger("test_branches").error("by name")
    warnings.warn("a warning", FutureWarning, stacklevel=1)
    LOGGER.warning("the sum is %s", x.sum())
    if m.any():
        LOGGER.warning("on one side")
        return None if x[0] > 9 else x
    return x


def test_a_message_is_issued_once_unless_data_decides_it():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    LOGGER.addHandler(handler)
    step = compiled(lambda x, m: x if logs(x, m) is None else -x)
    try:
        with pytest.warns(FutureWarning, match="a warning") as warned:
            for mask in masks():
                step(vector(), mask)
    finally:
        LOGGER.removeHandler(handler)
    assert said == ["always said", "by name"]
    ours = [each for each in warned if each.category is FutureWarning]
    assert [(x.filename, x.lineno) for x in ours] == [(__file__, logs.__code__.co_firstlineno + 3)]


def test_explain_lists_what_was_merged_and_what_was_left_out():
    step = torchmask.explain(lambda x, m: logs(x, m) is None, static=True, backend="aot_eager")
    with pytest.warns(FutureWarning):
        report = step(vector(), masks()[0])
    reasons = {x.line - logs.__code__.co_firstlineno: x.reason for x in report.rewritten}
    assert report.static and "issued once" in reasons[1] and "both sides" in reasons[5]
    assert "left out" in reasons[4] and "left out" in reasons[6]


def test_by_default_a_branch_keeps_its_graph_break():
    report = torchmask.explain(raises, backend="aot_eager")(vector(), masks()[0])
    assert not report.static and "static=True" in report.remaining[0].advice
    with pytest.raises(ValueError, match=WORDS):
        torchmask.compile(raises, backend="aot_eager")(vector(), masks()[-1])


def test_explain_lists_every_obstacle():
    def step(x, m):
        if m.any():
            x = x + torch.linalg.cholesky(x[:1, None].abs())[0]
        if m.all():
            print(end="")
        x = x if m[0] else -x
        while x.sum() > 9:  # last, since dynamo may leave the rest of such a frame to eager code
            x = x / 2
        return x

    report = torchmask.explain(step, static=True, backend="aot_eager")(vector(), masks()[0])
    reasons = {x.line - step.__code__.co_firstlineno: x.reason for x in report.remaining}
    assert "cholesky" in reasons[2] and "print" in reasons[4] and "while" in reasons[6]
    assert "static=True" not in str(report)


def test_a_refusal_inside_a_library_names_the_users_line():
    from torchvision.ops import remove_small_boxes

    def step(x, m):
        return remove_small_boxes(x[:4].view(1, 4), 1)

    refusal = refusal_of(step)
    assert "torchvision" in refusal and f"Called from {place_of(step, 1)[:-1]}." in refusal


def test_a_frame_with_nothing_to_compile_is_no_obstacle():
    def step(x, m):
        while x.sum() > 9:
            x = x / 2
        return x

    report = torchmask.explain(step, static=True, backend="aot_eager")(vector(), masks()[0])
    assert [each.line - step.__code__.co_firstlineno for each in report.remaining] == [1]


def test_the_advice_on_a_size_from_a_tensor_fits_it():
    def size_of(x):
        return (x[0].detach() * 3).long().abs()

    returned = refusal_of(lambda x, m: x.new_ones(size_of(x).item()))
    unbounded = refusal_of(lambda x, m: torch.arange(size_of(x).item()).sum())
    assert "Python number" in returned and "clamp(0, " in unbounded
    assert "pack" not in returned + unbounded
    assert_static(lambda x, m: torch.arange(size_of(x).clamp(0, 4).item()).sum() * x)


def test_an_error_that_no_data_decides_is_named():
    def step(x, m):
        if torch.compiler.is_compiling():
            raise KeyError("only when compiled")
        return x

    assert "KeyError" in refusal_of(step)


def test_an_operator_that_needs_a_count_is_told_from_python_that_does():
    assert "torchmask.pack" in refusal_of(lambda x, m: torch.hash_tensor(x.detach()[m], dim=0))
    assert "Python needs" in refusal_of(lambda x, m: {0: x, 1: -x}[len(x[m])])


def test_another_librarys_operator_is_reported_as_unchecked():
    @torch.library.custom_op("test_branches::sum_of_first", mutates_args=())
    def sum_of_first(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        return x[: int(count)].sum()

    sum_of_first.register_fake(lambda x, count: x.new_empty(()))
    explain = torchmask.explain(lambda x, m: sum_of_first(x, m.sum()), backend="aot_eager")
    report = explain(vector().detach(), masks()[0])
    (entry,) = report.unchecked
    assert report.static and "sum_of_first" in entry.reason and entry.reason in str(report)
