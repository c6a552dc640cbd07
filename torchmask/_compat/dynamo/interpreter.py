"""Puts a `Director` between dynamo and each instruction, call and node of one trace.

Dynamo has no way to trace both sides of a branch. The hooks are attributes of this trace's own
objects, so other traces never see them. It imports dynamo.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch._dynamo import exc
from torch._dynamo.utils import get_fake_value, set_example_value
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch._dynamo.variables.builder import handle_traced_output
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_aggregate, map_arg

from torchmask._compat.dynamo.activation import Activation, Registers
from torchmask._compat.dynamo.bytecode import Flow
from torchmask._compat.dynamo.frames import Frame
from torchmask._compat.dynamo.heap import Heap, Originals
from torchmask._compat.dynamo.unlisted import UnlistedState
from torchmask._compat.dynamo.variables import Variable
from torchmask._compat.runtime import modes

_aten = torch.ops.aten
_SIZES = (
    _aten.sym_size.int,
    _aten.sym_stride.int,
    _aten.sym_storage_offset,
    _aten.sym_storage_offset.default,
)
_ERROR_OF_AN_OPERATOR = getattr(exc, "FakeTensorObservedException", ())  # since torch 2.12


class Director(Protocol):
    def step(self, run: Callable[[], bool]) -> bool:
        """`run` has dynamo take the next instruction. Both return whether the call goes on."""

    def call(self, function: Variable, args: list[Variable], kwargs: Any) -> Variable | None:
        """The result of a call, or None to leave it to dynamo."""

    def on_error(self, is_of_an_operator: bool) -> None:
        """Is told of an exception in the traced code, before dynamo looks for its handler."""

    def operand(self, node: Node) -> Node:
        """What a new node should read in place of `node`."""

    def add_node(self, graph: Graph, call: tuple[Any, ...], make: Callable[[], Node]) -> Node: ...

    def reading_an_input(self, of: Node | None = None) -> contextlib.AbstractContextManager[None]:
        """Dynamo keeps what it builds for an input, or for a size `of` a node that a subgraph
        needs, wherever the first use was."""


class Snapshot(NamedTuple):
    registers: Registers
    heap: Heap
    modes: modes.Modes
    lengths: tuple[int, ...]
    unlisted: UnlistedState


class Interpreter:
    def __init__(self, frame: Frame, director: Director) -> None:
        self._output, self._director = frame.output, director
        self._flows: dict[int, Flow] = {}
        self._originals = Originals()
        self._tracers: dict[Graph, Any] = {}
        self._proxies: dict[Node, Proxy] = {}  # a subgraph lifts each one that it is given
        self.activation: Any = None  # the innermost

    @contextlib.contextmanager
    def directing(self) -> Iterator[None]:
        output, push, pop = self._output, self._output.push_tx, self._output.pop_tx

        def enter(*args: Any, **kwargs: Any) -> Any:
            result, translator = push(*args, **kwargs), output.current_tx
            self.activation = Activation(translator, self.activation, self._flows)
            self._hook_translator(translator)
            self._hook_tracer(output.current_tracer)
            return result

        def leave(*args: Any, **kwargs: Any) -> Any:
            for name in ("step", "call_function", "exception_handler"):
                vars(self.activation.translator).pop(name, None)
            self.activation = self.activation.caller
            return pop(*args, **kwargs)

        self._originals.changed(output.side_effects)
        output.push_tx, output.pop_tx = enter, leave
        try:
            yield
        finally:
            del output.push_tx, output.pop_tx
            for tracer in self._tracers.values():
                del tracer.create_proxy, tracer.create_node

    def _hook_translator(self, translator: Any) -> None:
        step, call, handle = translator.step, translator.call_function, translator.exception_handler

        def directed_step(*args: Any, **kwargs: Any) -> bool:
            return self._director.step(functools.partial(step, *args, **kwargs))

        def call_function(*args: Any, **kwargs: Any) -> Any:
            result = self._director.call(*(*args, *kwargs.values())[:3])
            return call(*args, **kwargs) if result is None else translator.push(result)

        def exception_handler(*args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values())
            self._director.on_error(any(isinstance(x, _ERROR_OF_AN_OPERATOR) for x in given))
            return handle(*args, **kwargs)

        translator.step = directed_step
        translator.call_function, translator.exception_handler = call_function, exception_handler

    def _hook_tracer(self, tracer: Any) -> None:
        if tracer.graph in self._tracers:
            return
        self._tracers[tracer.graph] = tracer
        create_proxy, create_node = tracer.create_proxy, tracer.create_node

        def operand(value: Any) -> Any:
            if not isinstance(value, Proxy) or isinstance(value, torch.fx.proxy.Attribute):
                return value
            self._proxies.setdefault(value.node, value)
            stand_in = self._director.operand(value.node)
            return value if stand_in is value.node else self._proxy(stand_in)

        def add_proxy(
            kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
        ) -> Any:
            is_lifted = tracer.graph is not self.graph and target in _SIZES
            with contextlib.ExitStack() as stack:
                if is_lifted:
                    stack.enter_context(self._director.reading_an_input(args[0].node))
                elif kind.startswith("call"):
                    args, kwargs = (
                        map_aggregate(args, operand),
                        dict(map_aggregate(kwargs, operand)),
                    )
                return create_proxy(kind, target, args, kwargs, *rest, **more)

        def add_node(op: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any) -> Node:
            make = functools.partial(create_node, op, target, args, kwargs, *rest, **more)
            if not op.startswith("call"):
                return make()
            return self._director.add_node(tracer.graph, (op, target, args, kwargs), make)

        tracer.create_proxy, tracer.create_node = add_proxy, add_node

    def build_input(self, build: Callable[[], Variable]) -> Variable:
        with self._director.reading_an_input():
            variable = build()
        self._originals.note(variable)
        return variable

    def replace_input(self, source: Any, variable: Variable) -> None:
        """For later reads, which need not go through the builder."""
        self._output.variable_tracker_cache[source] = variable

    # Graphs

    @property
    def graph(self) -> Graph:
        return self._output.current_tracer.graph

    def enclosing_graphs(self, graph: Graph) -> Iterator[Graph]:
        """`graph` first."""
        tracer = self._tracers[graph]
        while tracer is not None:
            yield tracer.graph
            tracer = tracer.parent

    def can_hold_a_branch(self) -> bool:
        """Of the subgraphs, only that of a checkpoint becomes part of the joint graph as it is."""
        tracers = (self._tracers.get(each) for each in self.enclosing_graphs(self.graph))
        names = (str(each and each.source_target) for each in tracers if not each or each.parent)
        is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
        return not is_transformed and all("checkpoint" in each for each in names)

    def _proxy(self, node: Node) -> Proxy:
        if node not in self._proxies:
            self._proxies[node] = Proxy(node, self._tracers[node.graph])
        return self._proxies[node]

    def append(self, graph: Graph, function: Callable[..., Any], *args: Any) -> Node:
        """Adds a call without running it."""
        given = map_arg(args, self._proxy)  # type: ignore[arg-type]
        return self._tracers[graph].create_proxy("call_function", function, given, {}).node

    def run(self, node: Node) -> None:
        """Gives a new node its fake value."""
        value = get_fake_value(node, self.activation.translator)
        if value is not None:
            set_example_value(node, value)
            self._tracers[node.graph].track_produced_symints(value, self._proxy(node))

    def variable_of(self, node: Node) -> Variable:
        value, translator = node.meta["example_value"], self.activation.translator
        if isinstance(value, torch.Tensor):
            proxy = Proxy(node, self._tracers[node.graph])  # each variable needs its own
            return handle_traced_output(value, translator, proxy, {}, None, TensorVariable)
        return SymNodeVariable.create(translator, self._proxy(node), value)

    # State

    @property
    def effects(self) -> Any:
        return self._output.side_effects

    @property
    def python_draws(self) -> int:
        """How often the trace has called Python's `random`."""
        return len(self._output.random_calls)

    def heap(self, roots: Any) -> Heap:
        """Of `roots`, and of all that the callers of the running function hold."""
        callers = list(self.activation.and_callers())[1:]
        held = [(each.stack, each.variables, each.arguments) for each in callers]
        return Heap(self.effects, self._originals, [roots, held])

    def _growing_lists(self) -> list[list[Any]]:
        return [self._output.cleanup_hooks, vars(self._output).get("local_generators", [])]

    def checkpoint(self) -> Snapshot:
        activation = self.activation
        heap = self.heap([activation.stack, activation.variables, activation.arguments])
        lengths = tuple(map(len, self._growing_lists()))
        return Snapshot(activation.save(), heap, modes.current(), lengths, self._unlisted())

    def _unlisted(self) -> UnlistedState:
        return UnlistedState(self.activation.translator, self.effects)

    def unlisted_change_since(self, checkpoint: Snapshot) -> str | None:
        """The name of a field of dynamo's that can be neither put back nor merged."""
        return checkpoint.unlisted.first_difference(self._unlisted())

    def rewind(self, checkpoint: Snapshot) -> None:
        while len(self._output.cleanup_hooks) > checkpoint.lengths[0]:
            self._output.cleanup_hooks.pop()()  # of a `with` block that will not be left
        for growing, length in zip(self._growing_lists(), checkpoint.lengths, strict=True):
            del growing[length:]
        modes.switch(modes.current(), checkpoint.modes)
        self.activation.restore(checkpoint.registers)
        checkpoint.heap.restore(self.effects)
