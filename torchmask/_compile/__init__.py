"""`torchmask.compile` and `explain`, and the backend that torch.compile knows as "torchmask".

docs/compiler.md is the guide to this package. The modules that do the work import sympy and
inductor, which is slow, so they are loaded when the first backend is made.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchmask._compat.dynamo import call_hooks
from torchmask._compat.features import Feature, disable_if_torch_changed
from torchmask._compile.dynamo_backend import Backend, backend_for
from torchmask._compile.report.decisions import Decisions
from torchmask._compile.report.findings import Entry, Failure
from torchmask._compile.report.summary import Report
from torchmask._compile.report.wording import MISFIT
from torchmask._ops import linear_rows  # noqa: F401  (a cached graph may call its operator)

_named_backend = functools.cache(Backend)


def __getattr__(name: str) -> Backend:
    """Dynamo loads `backend` when a program first asks for it by name."""
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _named_backend()


def compile(
    fn_or_module: Callable[..., Any] | None = None,
    *,
    static: bool = False,
    capacity: int | float | None = None,
    head_capacity: int | float | None = None,
    **options: Any,
) -> Any:
    """`torch.compile`, with fixed shapes for `x[mask]` and whatever is computed from it.

    By default that is done where it is proved equal and is cheap, and the rest behaves as under
    `torch.compile`. `static=True` gives one graph with no host sync whatever that costs, or raises
    RuntimeError; both sides of a branch on data then run. `capacity`, a number of rows or a share
    of the mask's size, packs each selection into that many; a larger count is an error.
    `head_capacity` is the same for the rows of a vocabulary head that are read. The other options
    are those of `torch.compile`.
    """
    if fn_or_module is None:
        return functools.partial(
            compile, static=static, capacity=capacity, head_capacity=head_capacity, **options
        )
    ours = backend_for(options, static, capacity, head_capacity)
    if not ours.fits_this_torch:
        if static:
            raise ours.refusal_for_a_misfit()
        return torch.compile(fn_or_module, backend=ours.then, **options)
    if static:
        options["fullgraph"] = True
        with disable_if_torch_changed(Feature.SECOND_LOOK):
            call_hooks.clear_skip_mark(fn_or_module)
    return torch.compile(fn_or_module, backend=ours, **options)


def explain(
    fn_or_module: Callable[..., Any],
    *,
    static: bool = False,
    capacity: int | float | None = None,
    head_capacity: int | float | None = None,
    **options: Any,
) -> Callable[..., Report]:
    """A function that runs `fn_or_module` once and reports what `compile` would make of it.

    Like dynamo's own `explain`, it calls `torch.compiler.reset()` before and after.
    """
    decide = decisions_for(
        fn_or_module, static=static, capacity=capacity, head_capacity=head_capacity, **options
    )
    return lambda *args, **kwargs: decide(*args, **kwargs).report()


def decisions_for(
    fn_or_module: Callable[..., Any],
    *,
    static: bool = False,
    capacity: int | float | None = None,
    head_capacity: int | float | None = None,
    **options: Any,
) -> Callable[..., Decisions]:
    ours = backend_for(options, static, capacity, head_capacity, explains=True)
    options["fullgraph"] = False

    def run(*args: Any, **kwargs: Any) -> Decisions:
        torch.compiler.reset()
        ours.forget()
        decisions = ours.decisions
        try:
            backend = ours if ours.fits_this_torch else ours.then
            torch.compile(fn_or_module, backend=backend, **options)(*args, **kwargs)
        finally:
            torch.compiler.reset()
        if not ours.fits_this_torch:
            decisions = Decisions()
            decisions.record([Failure(Entry("<unknown>", 0, MISFIT))])
        return decisions

    return run
