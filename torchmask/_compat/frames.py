"""Steers dynamo's trace of a frame, for our backend alone.

A backend sees only the finished graph. Whether `x[mask]` is captured is a global setting, and there
is no public way to decide it for one line, or to have a frame traced again.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from traceback import FrameSummary
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import torch
from torch.fx import Node

from torchmask._compat import handlers
from torchmask._compat.faults import own_code, passing_on
from torchmask._compat.features import Feature, providing

_SELECTING = r"aten\.(nonzero|index|masked_|_?unique|bincount|repeat_inter)|`torchmask\."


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
        self.in_operator = False  # as opposed to in the user's own Python
        self.last_operands: Any = None

    @contextlib.contextmanager
    def capturing(self, scalars: bool) -> Iterator[None]:
        """Lets operators have results whose size, or value, depends on data."""
        before = self.shape_env.settings
        self.shape_env.settings = dataclasses.replace(
            before,
            allow_dynamic_output_shape_ops=True,
            allow_scalar_outputs=scalars or before.allow_scalar_outputs,
        )
        try:
            yield
        finally:
            self.shape_env.settings = before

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

    frame: Frame
    captures_scalars: bool

    def run(self, trace: Callable[[], None]) -> None: ...

    def captures(self, node: Node) -> bool:
        """Whether to capture an operator at which torch.compile would break the graph."""

    def evaluate(self, node: Node, operands: Any, run: Callable[[], Any]) -> Any:
        """`run` gives a node its fake value."""

    def build_input(self, build: Callable[[], Any], value: Any, source: Any) -> Any:
        """`build` makes dynamo's variable for `value`, an object of the caller's."""


class _State(threading.local):
    steering: Any = None


_state = _State()


def current_steering() -> Any:
    return _state.steering


def innermost_backend(backend: Any) -> Any:
    """Behind the wrappers of torch.compile, of dynamo's debugging aids and of DDP."""
    backend = getattr(backend, "__self__", backend)
    for name in ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"):
        if name in getattr(backend, "__dict__", ()):
            return innermost_backend(getattr(backend, name))
    return backend


def steer_traces(kind: type, steering_for: Callable[[Any, Frame], Steering | None]) -> None:
    """Patches dynamo. Traces for any backend that is not of this `kind` go on as before."""
    translators, utils = torch._dynamo.symbolic_convert.InstructionTranslator, torch._dynamo.utils
    builders = torch._dynamo.variables.builder.VariableBuilder
    trace, run_node, build = translators.run, utils.run_node, builders.__call__
    signature_of_run_node = inspect.signature(run_node)
    fake = torch._subclasses.fake_tensor
    needs_capture = fake.DynamicOutputShapeException, fake.DataDependentOutputException

    @functools.wraps(trace)
    def steered_trace(translator: Any, *args: Any, **kwargs: Any) -> Any:
        steering = None
        with providing(Feature.FIXED_SHAPES):
            backend = innermost_backend(translator.output.compiler_fn)
            if isinstance(backend, kind):
                steering = steering_for(backend, Frame(translator))
        run = functools.partial(passing_on, trace, translator, *args, **kwargs)
        outer, _state.steering = _state.steering, steering
        try:
            return run() if steering is None else steering.run(run)
        except Exception:
            if steering is not None:
                with providing(Feature.FIXED_SHAPES):
                    steering.frame.forget_stray_users()
            raise
        finally:
            _state.steering = outer

    def run_or_capture(steering: Steering, node: Node, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except RuntimeError as error:
            if not (isinstance(error.__cause__, needs_capture) and steering.captures(node)):
                raise
        with steering.frame.capturing(steering.captures_scalars):
            return run()

    @functools.wraps(run_node)
    def steered_node(*args: Any, **kwargs: Any) -> Any:
        steering = _state.steering
        if steering is None:
            return run_node(*args, **kwargs)
        outer, steering.frame.in_operator = steering.frame.in_operator, True
        try:
            with own_code():
                given = signature_of_run_node.bind(*args, **kwargs).arguments
                node, operands = given["node"], [given["args"], given["kwargs"]]
                steering.frame.last_operands = operands
                stock = functools.partial(passing_on, run_node, *args, **kwargs)
                run = functools.partial(run_or_capture, steering, node, stock)
                return steering.evaluate(node, operands, run)
        finally:
            steering.frame.in_operator = outer

    @functools.wraps(build)
    def steered_build(*args: Any, **kwargs: Any) -> Any:
        if _state.steering is None:
            return build(*args, **kwargs)
        stock = functools.partial(passing_on, build, *args, **kwargs)
        with own_code():
            builder, value, *_ = *args, *kwargs.values()
            return _state.steering.build_input(stock, value, builder.source)

    builders.__call__ = steered_build  # type: ignore[method-assign]
    translators.run = steered_trace  # type: ignore[assignment]
    utils.run_node = steered_node


def capturing_scalars() -> Any:
    """Dynamo's `Tensor.item` looks at the global setting. The compile lock is held."""
    return torch.compiler.config.patch(capture_scalar_outputs=True)  # type: ignore[attr-defined]


def is_restart(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def is_graph_break(error: BaseException) -> bool:
    return isinstance(error, (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError))


def is_frame_without_operators(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.SkipFrame) and "No ops traced" in str(error)


def is_error_of_an_operator(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchRuntimeError)


def is_need_for_a_constant(error: BaseException) -> bool:
    return "SymNodeVariable() is not a constant" in str(error)


def is_write_to_a_saved_tensor(error: BaseException) -> bool:
    """Eager code raises this only in backward, and tracing at once."""
    return "modified by an inplace operation" in str(error)


def kind_of_break(message: str) -> Literal["branch", "selection", "number", "host", "other"]:
    """Dynamo gives only its message. This chooses the advice, and decides nothing."""
    if re.search("ata-dependent (branch|jump)|guard on data-dependent|generic_jump", message):
        return "branch"
    if "Dynamic shape operator" in message:
        return "selection" if re.search(_SELECTING, message) else "host"
    if re.search(r"Tensor\.item|\A\s*.*tolist|aten\._local_scalar|specialized integer", message):
        return "number"
    return "host" if "Data dependent operator" in message else "other"


def stack_of(error: BaseException) -> list[FrameSummary]:
    return list(getattr(error, "real_stack", None) or [])


def cause_of(error: BaseException) -> BaseException:
    """What a backend raised, without dynamo's wrapper."""
    return getattr(error, "inner_exception", error)


def refuse(message: str) -> NoReturn:
    """Raises a RuntimeError that dynamo hands on as it is."""
    raise torch._dynamo.exc.Unsupported(message) from None
