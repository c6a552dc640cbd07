"""An error in torchmask's own code costs the gain, and gives one warning and no other output."""

import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import lines_of_stderr, python
from thinning import IN_FULL
from torch._dynamo.utils import counters

import torchmask
from torchmask._compile.attempt import Attempt
from torchmask._compile.capture.steering import Steering
from torchmask._compile.operators import table
from torchmask._compile.pad import padding
from torchmask._compile.rewrite import early
from torchmask._library import PACKAGE


def step(x, m):
    y = x * 2
    y[m] = x[m]
    kept = y[m]
    if kept.dim() is not None and kept.shape[0] >= 0:
        kept = kept.sin()
    return kept.softmax(0).square().sum() + x[m].mean()


def outcome_of(function):
    x = torch.arange(1.0, 6.0, requires_grad=True)
    result = function(x, torch.arange(5) < 3)
    return result, torch.autograd.grad(result, x)


def broken(*_, **__):
    raise KeyError("a bug\n" + "with much to say " * 50)


BUGS = {
    "at a node": lambda: mock.patch.object(Steering, "_observe", broken),
    "at a selection": lambda: mock.patch.object(Steering, "captures", broken),
    "at an input": lambda: mock.patch.object(Steering, "build_input", broken),
    "at a guard": lambda: mock.patch.object(Steering, "_observe_guard", broken),
    "in a rewrite": lambda: mock.patch.object(early, "_rewrite", broken),
    "in the joint graph": lambda: mock.patch.object(padding, "find_groups", broken),
    "in a rule": lambda: mock.patch.dict(table.ROWS[torch.ops.aten.sum], rule=broken),
    "after the trace": lambda: mock.patch.object(Steering, "issue_messages", broken),
}


def padded(x, m):
    kept = x[m].exp()
    return kept.sum() if len(kept) + 1 else x.sum()


def graphs_of(function):
    torch.compiler.reset()
    counters.clear()
    torch.testing.assert_close(outcome_of(function), outcome_of(padded))
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("bug", BUGS)
def test_the_frame_is_compiled_as_by_torch_compile(bug):
    function = padded if bug == "at a guard" else lambda x, m: x[m].exp().sum()
    with BUGS[bug](), pytest.warns(torchmask.FallbackWarning) as caught:
        graphs = graphs_of(torchmask.compile(function, backend="aot_eager"))
    discarded = 2 * (bug == "after the trace")  # on each side of the break
    assert graphs - discarded == graphs_of(torch.compile(function, backend="aot_eager"))
    (warning,) = [each for each in caught if each.category is torchmask.FallbackWarning]
    assert "KeyError" in str(warning.message) and len(str(warning.message)) < 320
    assert (warning.filename, warning.lineno) == (__file__, function.__code__.co_firstlineno)


def test_the_programs_own_except_does_not_see_it():
    def careful(x):
        try:
            return x + 1
        except Exception:
            return x

    with BUGS["at a node"](), pytest.warns(torchmask.FallbackWarning):
        assert torchmask.compile(careful, backend="aot_eager")(torch.ones(())) == 2


def test_a_filter_makes_it_an_error_of_its_own_kind():
    with BUGS["in a rewrite"](), pytest.raises(torchmask.FallbackWarning):
        outcome_of(torchmask.compile(step, backend="aot_eager"))


def test_static_refuses_and_explain_reports_it():
    with BUGS["in a rewrite"]():
        with pytest.raises(RuntimeError, match=r"(?s)static=True.*failed at its early\.py"):
            outcome_of(torchmask.compile(step, backend="aot_eager", static=True))
        with pytest.warns(torchmask.FallbackWarning):
            report = torchmask.explain(step, backend="aot_eager")(torch.ones(3), torch.ones(3) > 0)
    assert not report.static and "torchmask failed" in report.remaining[0].reason


def test_the_programs_own_error_is_no_fallback():
    with pytest.raises(RuntimeError, match=r"size|shape|dim"):
        torchmask.compile(lambda x: x[x > 0].sum() + x @ x[1:], backend="aot_eager")(torch.ones(3))


def test_nor_is_an_error_of_the_users_backend():
    with pytest.raises(RuntimeError, match="a bug"):
        torchmask.compile(lambda x: x[x > 0].sum(), backend=broken)(torch.ones(3))


QUIET = """
import torch, torchmask, warnings
from unittest import mock
warnings.simplefilter("always", torchmask.FallbackWarning)
compiled = torchmask.compile(lambda x: x[x > 0].view(-1, 1).softmax(0).sum())
with mock.patch("{target}", None):
    assert compiled(torch.ones(1, requires_grad=True)) == 1
"""


@pytest.mark.parametrize(
    "target",
    [
        "torchmask._compat.graphs.symbols.counts_in",
        "torchmask._compile.protect.gradients._depends_on_sides",
    ],
)
def test_torch_logs_nothing(target):
    done = python("-c", QUIET.format(target=target))
    assert done.returncode == 0, done.stderr
    (line,) = (each for each in lines_of_stderr(done) if each.strip() not in QUIET)  # or its source
    assert "FallbackWarning" in line


class Saboteur:
    """Notes each function of the compiler that a trace calls, and makes `victim` raise."""

    FOLDERS = (str(PACKAGE / "_compile"), str(PACKAGE / "_compat"))

    def __init__(self, victim=None):
        self.victim, self.seen = victim, {}

    def __call__(self, frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(self.FOLDERS):
            self.seen.setdefault(code)
            if code is self.victim:
                raise KeyError("a bug")

    def run(self):
        """Python drops a profiler that raises, so a bug strikes once."""
        torch.compiler.reset()
        run = Attempt._run_steered

        def watched(*args):
            sys.setprofile(self)
            try:
                return run(*args)
            finally:
                sys.setprofile(None)

        with mock.patch.object(Attempt, "_run_steered", watched):
            return outcome_of(torchmask.compile(step, backend="aot_eager"))


@pytest.mark.slow
def test_a_bug_in_any_function_leaves_the_result():
    (census := Saboteur()).run()
    # These lie between torch and `errors_as_faults`, or are that, and do nothing else.
    is_between = ("steered_", "evaluate_and_tell", "compare", "call_wrapped", "errors_as_faults")
    is_between += ("__torch_dispatch__",)
    victims = [x for x in census.seen if not x.co_name.startswith(is_between)]
    assert len(victims) > 200
    for victim in victims[:: 1 if IN_FULL else 17]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", torchmask.FallbackWarning)
            place = f"{Path(victim.co_filename).name}:{victim.co_firstlineno}"
            torch.testing.assert_close(Saboteur(victim).run(), outcome_of(step), msg=place)
