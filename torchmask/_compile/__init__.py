"""`torchmask.compile` and `explain`, and the backend that torch.compile knows as "torchmask".

docs/compiler.md is the guide to this package. The modules that do the work import sympy and
inductor, which is slow, so they are loaded when the first backend is made.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch.fx import GraphModule

from torchmask._compat import dynamo, entries, frames, inductor, vetting
from torchmask._compat.features import Feature, is_on, providing
from torchmask._compile import fusion, in_place  # noqa: F401  (they register rules)
from torchmask._compile.decisions import Decisions
from torchmask._compile.notes import STATIC_REFUSAL, Entry
from torchmask._compile.report import Report
from torchmask._library import source_digest
from torchmask._ops import linear_rows  # noqa: F401  (a cached graph may call its operator)

MISFIT = f"torchmask cannot steer the tracing of torch {torch.__version__}"


@dataclass(unsafe_hash=True)  # not frozen, since dynamo sets an attribute on a backend
class Backend:
    """Gives masked code fixed shapes, then hands the graph to another backend."""

    then: str | Callable[..., Any] = "inductor"
    static: bool = False
    capacity: int | float | None = None
    explains: bool = False
    head_capacity: int | float | None = None
    kinds_of_capacity: tuple[type, ...] = field(init=False, default=())  # since 1 == 1.0
    decisions: Decisions = field(default_factory=Decisions, compare=False)

    __name__ = "torchmask"
    exports: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.kinds_of_capacity = type(self.capacity), type(self.head_capacity)
        _patch_dynamo()

    @property
    def pads(self) -> bool:
        return self.then in ("inductor", "aot_eager")

    @property
    def fits_this_torch(self) -> bool:
        if self.exports:
            return is_on(Feature.EXPORT)
        return is_on(Feature.STATIC if self.static else Feature.FIXED_SHAPES)

    def __call__(self, module: GraphModule, inputs: list[Any], **settings: Any) -> Any:
        compiler = dynamo.resolve_backend(self.then, **settings)
        if trace := frames.current_steering():
            from torchmask._compile.stages import compile_graph

            return compile_graph(trace, module, inputs, compiler)
        if self.static and not self.explains:
            raise RuntimeError(f"{STATIC_REFUSAL} {MISFIT}")
        return compiler(module, inputs)

    def reset(self) -> None:
        """torch.compiler.reset() calls this."""
        self.decisions = Decisions()
        inductor.forget_cuda_graphs()

    def __reduce__(self) -> Any:
        return Backend, (self.then, self.static, self.capacity, False, self.head_capacity)


_is_patched = False


def _patch_dynamo() -> None:
    global _is_patched
    if _is_patched:
        return
    vetting.vet_once()
    with providing(Feature.FIXED_SHAPES):
        from torchmask._compile import stages, trace  # noqa: F401  (a misfit shows on import)

        frames.steer_traces(Backend, trace.trace_for)
    with providing(Feature.SERVING):
        entries.watch_entries(Backend)
    _is_patched = True


_named_backend = functools.cache(Backend)


def __getattr__(name: str) -> Backend:
    """Dynamo loads `backend` when a program first asks for it by name."""
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _named_backend()


inductor.add_to_cache_keys(source_digest)
inductor.keep_asserts(dynamo.is_our_check)
inductor.keep_asserts_out_of_openmp(dynamo.is_our_check)


def _check_capacity(name: str, capacity: Any, backend: Backend) -> None:
    if capacity is None:
        return
    if isinstance(capacity, bool) or not isinstance(capacity, (int, float)):
        raise TypeError(f"{name} must be an int or a float, but is {type(capacity).__name__}")
    if not (capacity >= 1 if isinstance(capacity, int) else 0 < capacity <= 1):
        raise ValueError(
            f"{name} must be a positive int, or a share above 0 and up to 1, but is {capacity}"
        )
    if not backend.pads:
        raise ValueError(f'{name} needs backend="inductor" or "aot_eager"')


def backend_for(
    options: dict[str, Any],
    static: bool,
    capacity: Any,
    head_capacity: Any,
    explains: bool = False,
    kind: Callable[..., Backend] = Backend,
) -> Any:
    then = options.pop("backend", None) or "inductor"
    then = "inductor" if then == "torchmask" else then
    made = kind(then, static, capacity, explains, head_capacity)
    _check_capacity("capacity", capacity, made)
    _check_capacity("head_capacity", head_capacity, made)
    if made.fits_this_torch:
        settings = {name: options.get(name) for name in ("mode", "options")}
        dynamo.resolve_backend(then, **settings)  # for its errors
    return made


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
    own = backend_for(options, static, capacity, head_capacity)
    if not own.fits_this_torch:
        if static:
            raise RuntimeError(f"{STATIC_REFUSAL} {MISFIT}")
        return torch.compile(fn_or_module, backend=own.then, **options)
    if static:
        options["fullgraph"] = True
        with providing(Feature.SECOND_LOOK):
            entries.look_again(fn_or_module)
    return torch.compile(fn_or_module, backend=own, **options)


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
    own = backend_for(options, static, capacity, head_capacity, explains=True)
    options["fullgraph"] = False

    def run(*args: Any, **kwargs: Any) -> Report:
        torch.compiler.reset()
        own.decisions = decisions = Decisions()
        try:
            backend = own if own.fits_this_torch else own.then
            torch.compile(fn_or_module, backend=backend, **options)(*args, **kwargs)
        finally:
            torch.compiler.reset()
        if not own.fits_this_torch:
            return Report(False, [], [Entry("<unknown>", 0, MISFIT)])
        return decisions.report()

    return run
