"""Holds a program against eager code with torchmask.verify, with NaN in all padding."""

import contextlib
import re
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map

import torchmask
from torchmask._compat.dynamo import is_compiler_crash
from torchmask._compile.fixed import rules, walk
from torchmask._compile.fixed.layout import Padded
from torchmask._compile.notes import ASSUMED, STATIC_REFUSAL

PADDED, BROKEN, REFUSED = "one graph", "keeps a graph break", "refused by static=True"
ASSERTED, ALWAYS_AN_ERROR = "fails an assumption of static=True", "always an error"
AS_STOCK = "differs as torch.compile does"
NO_SUCH_INDEX = 10**9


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
    """Fills the padding after each rule. `reached` gets each rule's name with each kind of layout
    that it met: among its operands, or in its result if it makes a tensor from sizes."""
    apply_rule = walk.apply_rule

    def apply_and_poison(cx, args, options):
        result = apply_rule(cx, args, options)
        if reached is not None:
            tensors = cx.operands or [x for x in tree_leaves(result) if isinstance(x, Padded)]
            kinds = {own.kind for each in tensors for own in each.layouts if own} or {"whole"}
            reached.update((name_of(rules.rule_for(cx)), kind) for kind in kinds)
        return tree_map(_poisoned, result)

    with mock.patch.object(walk, "apply_rule", apply_and_poison):
        yield


def name_of(rule):
    return f"{rule.__module__.rpartition('.')[2]}.{rule.__name__}"


def problem_of(verifier, arguments):
    """None if the two agree. An error of eager code's that compiled code raises too is returned,
    and a difference, a refusal or a crash of the compiler is raised."""
    try:
        verifier(*arguments)
    except Exception as error:
        if error.__cause__ is None or isinstance(error, AssertionError):
            raise
        if STATIC_REFUSAL in str(error.__cause__):
            raise error.__cause__ from None
        return error
    return None


def _stock_fails_too(function, arguments, backend, ours):
    """Only an error is excused, and only by one of its kind. A wrong value is always wrong."""
    if "compiled code raises" not in str(ours):
        return False
    torch.compiler.reset()
    with mock.patch("torchmask._verify.compile", torch.compile):
        try:
            problem_of(torchmask.verify(function, backend=backend), arguments)
        except AssertionError as stock:
            kinds = [re.findall(r"raises no error", str(each)[:32]) for each in (ours, stock)]
            crashes = [is_compiler_crash(each.__cause__) for each in (ours, stock)]
            return (
                "compiled code raises" in str(stock)
                and kinds[0] == kinds[1]
                and (crashes[1] or not crashes[0])
            )
    return False


def verdict_on(function, calls, reached=None, **options):
    """What became of `function` over the argument lists in `calls`, or an AssertionError."""
    torch.compiler.reset()
    counters.clear()
    verifier, errors, is_asserted = torchmask.verify(function, **options), [], False
    with poisoned_padding(reached):
        for index, arguments in enumerate(calls):
            try:
                errors.append(problem_of(verifier, arguments))
            except AssertionError as problem:
                if options.get("static") and ASSUMED in str(problem):
                    is_asserted = True
                elif _stock_fails_too(function, arguments, options["backend"], problem):
                    return AS_STOCK
                else:
                    raise AssertionError(f"call {index}: {str(problem)[:700]}") from problem
            except RuntimeError as refusal:
                assert options.get("static") and STATIC_REFUSAL in str(refusal), refusal
                assert "the rule for" not in str(refusal), refusal  # it crashed
                return f"{REFUSED}: {str(refusal).splitlines()[1].partition(': ')[2][:110]}"
    if is_asserted:
        return ASSERTED
    if all(errors):
        return ALWAYS_AN_ERROR
    return BROKEN if counters["graph_break"] or counters["unimplemented"] else PADDED
