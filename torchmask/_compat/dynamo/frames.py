"""Steers dynamo's trace of a frame, for our backend alone.

A backend sees only the finished graph. Whether `x[mask]` is captured is a global setting, and there
is no public way to decide it for one line, or to have a frame traced again.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from traceback import FrameSummary
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch.fx import Node

from torchmask._compat.dynamo import handlers
from torchmask._compat.faults import call_wrapped, errors_as_faults
from torchmask._compat.features import Feature, disable_if_torch_changed


class Site(NamedTuple):
    """A place in the source. `part` tells the expressions of one line apart, from Python 3.11."""

    file: str
    line: int
    part: Hashable = None


class Frame:
    """The frame that dynamo is tracing, with whatever it inlines."""

    def __init__(self, translator: Any) -> None:
        self._translator, self.output = translator, translator.output
        self._speculation_log = translator.speculation_log
        self.shape_env = self.output.shape_env
        code = translator.f_code
        self.site = Site(code.co_filename, code.co_firstlineno, code.co_name)
        self.must_be_one_graph = bool(translator.one_graph or translator.error_on_graph_break)

    def current_site(self) -> Site:
        inner = self.output.current_tx
        positions = getattr(inner.current_instruction, "positions", None)
        return Site(inner.f_code.co_filename, inner.lineno, tuple(positions or ()))

    def _translators(self) -> Iterator[Any]:
        inner = self.output.current_tx
        while inner is not None:
            yield inner
            inner = getattr(inner, "parent", None)

    def current_stack(self) -> list[FrameSummary]:
        return [each.frame_summary() for each in self._translators()][::-1]

    def is_in_the_outermost_graph(self) -> bool:
        return self.output.current_tracer.parent is None

    def skip_ddps_split(self, when: Callable[[Any], bool] = lambda module: True) -> None:
        """DDP cuts a graph between its buckets, and hands each part to the backend alone."""
        wrapper = splitting = self.output.compiler_fn
        while wrapper and not hasattr(
            owner := getattr(wrapper, "__self__", wrapper), "backend_compile_fn"
        ):
            wrapper = vars(owner).get("_torchdynamo_orig_backend")
        if not wrapper:
            return

        def split_or_not(module: Any, *args: Any, **kwargs: Any) -> Any:
            return (owner.backend_compile_fn if when(module) else splitting)(
                module, *args, **kwargs
            )

        split_or_not._torchdynamo_orig_backend = splitting  # type: ignore[attr-defined]
        self.output.compiler_fn = split_or_not

    def may_catch(self) -> bool:
        """Whether an `except` clause, or a context manager that is not torch's, is active."""
        return any(
            each.active_generic_context_managers
            or handlers.has_except_clause(each.f_code, each.lineno)
            for each in self._translators()
        )

    def a_caller_may_catch(self) -> bool:
        """Asking adds a guard, since the next call may come from elsewhere."""
        guards, source = torch._dynamo.guards, torch._dynamo.source
        module = self._translator.import_source(handlers.__name__)
        call = source.CallFunctionNoArgsSource(source.AttrSource(module, "a_caller_may_catch"))
        guards.install_guard(call.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
        return handlers.a_caller_may_catch()

    def graph_break(self) -> tuple[str, list[FrameSummary]] | None:
        """After a trace, why and where it ended before the end of the frame."""
        reason = self.output.compile_subgraph_reason
        return (reason.reason, reason.user_stack) if reason.graph_break else None

    def trace_again(self) -> NoReturn:
        self._speculation_log.clear()  # the next trace may take another way
        raise torch._dynamo.exc.TensorifyScalarRestartAnalysis(restart_reason="torchmask") from None

    def forget_stray_users(self) -> None:
        """Dynamo erases a discarded graph, and a failure under vmap leaves users outside it."""
        for tracer in self.output.tracers:
            for node in tracer.graph.nodes:
                for user in [each for each in node.users if each not in each.graph.nodes]:
                    del node.users[user]


class Steering(Protocol):
    """Whoever takes the decisions for one trace."""

    captures_scalars: bool

    def captures(self, node: Node) -> bool:
        """Whether to capture an operator at which torch.compile would break the graph."""

    def evaluate(self, node: Node, operands: Any, run: Callable[[], Any]) -> Any:
        """`run` gives a node its fake value."""

    def holds_back(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Whether a call is left out of the trace, as if it had returned None."""

    def build_input(self, build: Callable[[], Any], value: Any, source: Any) -> Any:
        """`build` makes dynamo's variable for `value`, an object of the caller's."""


class Attempt(Protocol):
    """One trace of one frame, from its first instruction to the end of its backend."""

    @property
    def frame(self) -> Frame: ...

    @property
    def steering(self) -> Steering: ...

    def run(self, trace: Callable[[], None]) -> None: ...


class _State(threading.local):
    attempt: Any = None


_state = _State()


def running_attempt() -> Any:
    return _state.attempt


def innermost_backend(backend: Any) -> Any:
    """Behind the wrappers of torch.compile, of dynamo's debugging aids and of DDP."""
    backend = getattr(backend, "__self__", backend)
    for name in ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"):
        if name in getattr(backend, "__dict__", ()):
            return innermost_backend(getattr(backend, name))
    return backend


def steer_traces(kind: type, attempt_for: Callable[[Any, Frame], Attempt | None]) -> None:
    """Patches dynamo. Traces for any backend that is not of this `kind` go on as before."""
    translators, utils = torch._dynamo.symbolic_convert.InstructionTranslator, torch._dynamo.utils
    builders = torch._dynamo.variables.builder.VariableBuilder
    trace, run_node, build = translators.run, utils.run_node, builders.__call__
    bases = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    call = bases.call_function
    signature_of_run_node = inspect.signature(run_node)
    fake = torch._subclasses.fake_tensor
    needs_capture = fake.DynamicOutputShapeException, fake.DataDependentOutputException

    @functools.wraps(trace)
    def steered_trace(translator: Any, *args: Any, **kwargs: Any) -> Any:
        attempt = None
        with disable_if_torch_changed(Feature.FIXED_SHAPES):
            backend = innermost_backend(translator.output.compiler_fn)
            if isinstance(backend, kind):
                attempt = attempt_for(backend, Frame(translator))
        run = functools.partial(call_wrapped, trace, translator, *args, **kwargs)
        outer, _state.attempt = _state.attempt, attempt
        try:
            return run() if attempt is None else attempt.run(run)
        except Exception:
            if attempt is not None:
                with disable_if_torch_changed(Feature.FIXED_SHAPES):
                    attempt.frame.forget_stray_users()
            raise
        finally:
            _state.attempt = outer

    def run_or_capture(attempt: Attempt, node: Node, run: Callable[[], Any]) -> Any:
        steering = attempt.steering
        try:
            return run()
        except RuntimeError as error:
            if not (isinstance(error.__cause__, needs_capture) and steering.captures(node)):
                raise
        with allowing_counts(attempt.frame.shape_env, steering.captures_scalars):
            return run()

    @functools.wraps(run_node)
    def steered_node(*args: Any, **kwargs: Any) -> Any:
        attempt = _state.attempt
        if attempt is None:
            return run_node(*args, **kwargs)
        with errors_as_faults():
            given = signature_of_run_node.bind(*args, **kwargs).arguments
            node, operands = given["node"], [given["args"], given["kwargs"]]
            stock = functools.partial(call_wrapped, run_node, *args, **kwargs)
            run = functools.partial(run_or_capture, attempt, node, stock)
            return attempt.steering.evaluate(node, operands, run)

    @functools.wraps(build)
    def steered_build(*args: Any, **kwargs: Any) -> Any:
        if _state.attempt is None:
            return build(*args, **kwargs)
        stock = functools.partial(call_wrapped, build, *args, **kwargs)
        with errors_as_faults():
            builder, value, *_ = *args, *kwargs.values()
            return _state.attempt.steering.build_input(stock, value, builder.source)

    @functools.wraps(call)
    def steered_call(translator: Any, *args: Any, **kwargs: Any) -> Any:
        if _state.attempt is not None:
            with errors_as_faults():
                if _state.attempt.steering.holds_back(*(*args, *kwargs.values())[:3]):
                    return translator.push(torch._dynamo.variables.ConstantVariable.create(None))
        return call(translator, *args, **kwargs)

    bases.call_function = steered_call  # type: ignore[assignment]
    builders.__call__ = steered_build  # type: ignore[method-assign]
    translators.run = steered_trace  # type: ignore[assignment]
    utils.run_node = steered_node


@contextlib.contextmanager
def allowing_counts(shape_env: Any, scalars: bool) -> Iterator[None]:
    """Lets operators have results whose size, or with `scalars` whose value, depends on data."""
    before = shape_env.settings
    shape_env.settings = dataclasses.replace(
        before,
        allow_dynamic_output_shape_ops=True,
        allow_scalar_outputs=scalars or before.allow_scalar_outputs,
    )
    try:
        yield
    finally:
        shape_env.settings = before


def capturing_scalars() -> Any:
    """Dynamo's `Tensor.item` looks at the global setting. The compile lock is held."""
    return torch.compiler.config.patch(capture_scalar_outputs=True)  # type: ignore[attr-defined]
