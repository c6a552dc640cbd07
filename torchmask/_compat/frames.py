"""Steers dynamo's trace of a frame, for our backend alone.

A backend sees only the finished graph. Whether `x[mask]` is captured is a global setting, and there
is no public way to decide it for one line, or to have a frame traced again.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from traceback import FrameSummary
from typing import Any, NoReturn, Protocol

import torch
from torch.fx import Node

from torchmask._compat.imports import when_imported


class Steering(Protocol):
    """The decisions for one trace."""

    def captures(self, node: Node, site: Hashable) -> bool:
        """Whether to capture an operator at which torch.compile would break the graph."""

    def run(self, frame: "Frame", trace: Callable[[], None]) -> None: ...


class _State(threading.local):
    steering: Any = None
    frame: Any = None


_state = _State()


def current_steering() -> Any:
    return _state.steering


class Frame:
    def __init__(self, translator: Any) -> None:
        self._translator = translator
        self.shape_env = translator.output.shape_env
        self.code = translator.f_code
        self.in_operator = False  # as opposed to in the user's own Python
        # It lasts through the restarts of one compilation.
        self.memory: dict[str, Any] = vars(translator.speculation_log).setdefault("torchmask", {})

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

    @property
    def must_be_one_graph(self) -> bool:
        return bool(self._translator.one_graph or self._translator.error_on_graph_break)

    def place(self) -> list[FrameSummary]:
        return [self._translator.frame_summary()]

    def graph_break(self) -> tuple[str, list[FrameSummary]] | None:
        """After a trace, why and where it ended before the end of the frame."""
        reason = self._translator.output.compile_subgraph_reason
        return (reason.reason, reason.user_stack) if reason.graph_break else None


def capturing_scalars() -> Any:
    """Dynamo's `Tensor.item` looks at the global setting. The compile lock is held."""
    return torch._dynamo.config.patch(capture_scalar_outputs=True)


def is_restart(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def trace_again(frame: Frame) -> NoReturn:
    frame._translator.speculation_log.clear()  # the next trace may take another way
    # Dynamo erases the discarded graph, and a failure under vmap leaves users that are not in it.
    for tracer in frame._translator.output.tracers:
        for node in tracer.graph.nodes:
            for user in [each for each in node.users if each not in each.graph.nodes]:
                del node.users[user]
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis(restart_reason="torchmask") from None


def stack_of(error: BaseException) -> list[FrameSummary]:
    return list(getattr(error, "real_stack", None) or [])


def cause_of(error: BaseException) -> BaseException:
    """What a backend raised, without dynamo's wrapper."""
    return getattr(error, "inner_exception", error)


def refuse(message: str) -> NoReturn:
    """Raises a RuntimeError that dynamo hands on as it is."""
    raise torch._dynamo.exc.Unsupported(message) from None


def _innermost(backend: Any) -> Any:
    """Behind the wrappers of torch.compile, of dynamo's debugging aids and of DDP."""
    backend = getattr(backend, "__self__", backend)
    for name in ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"):
        if name in getattr(backend, "__dict__", ()):
            return _innermost(getattr(backend, name))
    return backend


def _steer_traces(steering_for: Callable[[Any], Steering | None], module: Any) -> None:
    trace, run_node = module.InstructionTranslator.run, torch._dynamo.utils.run_node
    exceptions = torch._subclasses.fake_tensor
    needs_capture = exceptions.DynamicOutputShapeException, exceptions.DataDependentOutputException

    @functools.wraps(trace)
    def steered_trace(translator: Any) -> None:
        outer = _state.steering, _state.frame
        _state.steering = steering = steering_for(_innermost(translator.output.compiler_fn))
        try:
            if steering is None:
                return trace(translator)
            _state.frame = Frame(translator)
            return steering.run(_state.frame, lambda: trace(translator))
        finally:
            _state.steering, _state.frame = outer

    @functools.wraps(run_node)
    def steered_node(output: Any, node: Node, *rest: Any) -> Any:
        steering, frame = _state.steering, _state.frame
        if steering is None:
            return run_node(output, node, *rest)
        outer, frame.in_operator = frame.in_operator, True
        try:
            return run_node(output, node, *rest)
        except RuntimeError as error:
            inner = frame._translator.output.current_tx
            place = getattr(inner.current_instruction, "positions", None)  # from Python 3.11 on
            site = inner.f_code.co_filename, inner.lineno, place
            if not (isinstance(error.__cause__, needs_capture) and steering.captures(node, site)):
                raise
            with frame.capturing(steering.captures_scalars):
                return run_node(output, node, *rest)
        finally:
            frame.in_operator = outer

    module.InstructionTranslator.run = steered_trace
    torch._dynamo.utils.run_node = steered_node  # type: ignore[assignment]


def steer_traces(steering_for: Callable[[Any], Steering | None]) -> None:
    """`steering_for` gets the backend of each trace, and returns None for any that is not ours."""
    when_imported("torch._dynamo.symbolic_convert", functools.partial(_steer_traces, steering_for))


def is_graph_break(error: BaseException) -> bool:
    return isinstance(error, (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError))
