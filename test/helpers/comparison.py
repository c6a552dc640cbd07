"""Holds a program against eager code with torchmask.verify, with NaN in all padding."""

import contextlib
import re
import warnings
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map

import torchmask
from torchmask._compat.dynamo.errors import is_compiler_crash
from torchmask._compile.operators import table
from torchmask._compile.operators.layout import Padded
from torchmask._compile.pad import walk
from torchmask._compile.report.decisions import Decisions
from torchmask._compile.report.findings import SKIPPING, Verdict
from torchmask._compile.report.wording import ASSUMED, STATIC_REFUSAL

PADDED, BROKEN, REFUSED = "one graph", "keeps a graph break", "refused by static=True"
ASSERTED, ALWAYS_AN_ERROR = "fails an assumption of static=True", "always an error"
AS_STOCK = "differs as torch.compile does"
NO_SUCH_INDEX = 10**9

warnings.simplefilter(
    "error", torchmask.FallbackWarning
)  # for the sweeps, which run without pytest


def _poisoned(value):
    if not isinstance(value, Padded):
        return value
    dtype = value.data.dtype
    if dtype.is_floating_point or dtype.is_complex:
        poison = torch.nan
    else:
        poison = dtype == torch.bool or min(NO_SUCH_INDEX, torch.iinfo(dtype).max)
    return Padded(value.filled(poison), value.layouts)


@contextlib.contextmanager
def poisoned_padding(reached=None):
    """Fills the padding after each rule. `reached` gets each operator with each kind of layout
    that it met: among its operands, or in its result if it makes a tensor from sizes."""
    apply_rule = walk.apply_rule

    def apply_and_poison(cx, args, options):
        result = apply_rule(cx, args, options)
        if reached is not None:
            tensors = cx.operands or [x for x in tree_leaves(result) if isinstance(x, Padded)]
            kinds = {own.kind for each in tensors for own in each.layouts if own} or {"whole"}
            reached.update((key_of(cx.op), kind) for kind in kinds)
        return tree_map(_poisoned, result)

    with mock.patch.object(walk, "apply_rule", apply_and_poison):
        yield


def key_of(op):
    """Under which the table of operators has its rule."""
    key = table.key_of(op)
    return (
        key
        if "rule" in table.ROWS.get(key, ()) or torch.Tag.pointwise not in op.tags
        else torch.Tag.pointwise
    )


def shared_error(verifier, arguments):
    """The error that eager and compiled code both raise, if any. A difference, a refusal or a crash
    of the compiler is raised."""
    try:
        verifier(*arguments)
    except Exception as error:
        if isinstance(error, AssertionError) and str(error).startswith("compiled code"):
            raise
        ours = error.__cause__  # verify chains the two errors
        if ours is None or STATIC_REFUSAL in str(ours):
            raise ours or error from None
        return error
    return None


def _kind_of(difference):
    if not str(difference).startswith("compiled code raises"):
        return "a wrong value"
    if str(difference).startswith("compiled code raises no error"):
        return "no error"
    return "a crash" if is_compiler_crash(difference.__cause__) else "an error"


def stock_fails_alike(function, calls, options, ours):
    """An error, or the lack of one, is excused if torch.compile has it. A wrong value never is."""
    if _kind_of(ours) == "a wrong value":
        return False
    torch.compiler.reset()
    own = {name: options[name] for name in ("backend", "dynamic") if name in options}
    with mock.patch("torchmask._verify.compile", torch.compile):
        verifier = torchmask.verify(function, **own)
        for arguments in calls[:-1]:  # so that it has seen the same sizes
            with contextlib.suppress(Exception):
                verifier(*arguments)
        try:
            shared_error(verifier, calls[-1])
        except AssertionError as stock:
            return _kind_of(stock) == _kind_of(ours)
    return False


def is_the_users_own(error):
    """Whether an assert is one of those that docs/branches.md lists as the user's assumptions."""
    kinds = r"must select the same number| == .* must hold|squeeze|must equal another|must be \d"
    return ASSUMED in str(error) and bool(re.search(kinds, str(error)))


def _has_broken():
    return bool(counters["graph_break"] or counters["unimplemented"])


def verdict_on(function, calls, reached=None, stops_at_stock=False, asserted=None, **options):
    """What became of `function` over the argument lists in `calls`, or an AssertionError. With
    `stops_at_stock`, code that torchmask has left wholly to torch.compile gets no further call.
    `asserted` gets each argument list that fails an assumption."""
    torch.compiler.reset()
    counters.clear()
    verifier, errors = torchmask.verify(function, **options), []
    asserted = [] if asserted is None else asserted
    fixed, record = [], Decisions.record

    def note(decisions, findings):
        fixed.extend(
            x for x in findings if getattr(x, "verdict", None) in (Verdict.FIXED, *SKIPPING)
        )
        record(decisions, findings)

    with poisoned_padding(reached), mock.patch.object(Decisions, "record", note):
        for index, arguments in enumerate(calls):
            if stops_at_stock and index and _has_broken() and not fixed:
                return BROKEN
            try:
                errors.append(shared_error(verifier, arguments))
            except AssertionError as problem:
                if options.get("static") and is_the_users_own(problem):
                    asserted.append(arguments)
                elif "RNG ops in recompute regions" in str(problem):
                    return AS_STOCK  # on any graph without a gradient
                elif stock_fails_alike(function, calls[: index + 1], options, problem):
                    return AS_STOCK
                else:
                    raise AssertionError(f"call {index}: {str(problem)[:700]}") from problem
            except RuntimeError as refusal:
                assert options.get("static") and STATIC_REFUSAL in str(refusal), refusal
                assert "the rule for" not in str(refusal), refusal  # it crashed
                return f"{REFUSED}: {str(refusal).splitlines()[1].partition(': ')[2][:110]}"
    if asserted:
        return ASSERTED
    if all(errors):
        return ALWAYS_AN_ERROR
    # static=True cannot break, but torch 2.11 counts the error of a trace that was done again.
    return BROKEN if _has_broken() and not options.get("static") else PADDED
