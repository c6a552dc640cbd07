"""The sides of branches while dynamo traces them, and what each reads from outside.

A side works on its own copy of each outer tensor, and has its own symbol for each outer count. So
its writes, and what tracing assumes of a count there, stay inside it.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchmask._compat.dynamo import fx_nodes
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.dynamo.interpreter import Interpreter
from torchmask._compat.graphs import formulas, symbols
from torchmask._compat.runtime import fake
from torchmask._compat.runtime.writes import Memory, memory_of
from torchmask._compile.capture.branches.tape import Tape
from torchmask._compile.ir import marks
from torchmask._compile.ir.effects import placement_of
from torchmask._compile.ir.tags import side_of, tag_with_side
from torchmask._compile.report.findings import Refusal
from torchmask._compile.report.wording import LEAKS_OUT_OF_A_SIDE, USE_WHERE


@dataclass
class Copy:
    outer: Node
    local: Node
    placement: Any  # of `local`, when it was made
    grad_fn: Any


@dataclass(eq=False)
class Side:
    number: int  # the two sides of a branch differ in the last bit. 0 is the code outside all.
    parent: "Side | None" = None
    graph: Any = None
    taken: Any = None  # a node, for whether this side and all that it is in are taken
    fact: Any = None  # a condition on outer counts that holds here, until tracing is told of it
    key: Any = None
    visits: Counter[Any] = field(default_factory=Counter)  # to each branch, on this side itself
    copies: dict[int, Copy] = field(default_factory=dict)  # by the id of an outer fake tensor
    counts: dict[Any, Node] = field(default_factory=dict)  # by the outer symbol
    views: dict[Memory, set[int]] = field(default_factory=lambda: defaultdict(set))  # as `copies`
    written: set[Memory] = field(default_factory=set)
    calls: list[Node] = field(default_factory=list)  # those on the tape
    extras: list[Node] = field(default_factory=list)  # those that are made once, on demand

    def knows_of(self, symbol: Any) -> bool:
        return symbol in self.counts or (self.fact is not None and self.fact.has(symbol))

    def and_outer(self) -> Iterator["Side"]:
        side: Side | None = self
        while side:
            yield side
            side = side.parent


def dtype_of(number: Any) -> torch.dtype:
    if isinstance(number, (bool, torch.SymBool)):
        return torch.bool
    return torch.float64 if isinstance(number, (float, torch.SymFloat)) else torch.int64


class Recorder:
    """Adds nodes to dynamo's graphs, each for the side that it belongs to."""

    def __init__(self, interpreter: Interpreter, shape_env: Any) -> None:
        self._interpreter, self.shape_env = interpreter, shape_env
        self.outside = self.side = Side(0, graph=interpreter.graph)
        self.tapes: dict[Graph, Tape] = defaultdict(Tape)
        self.replayed: dict[Node, dict[str, Any]] = {}  # with its meta, which dynamo overwrites
        self.on_copy: Callable[[Tensor, Tensor], None] = lambda copy, outer: None
        self._numbers = itertools.count(2)
        self._is_literal = False  # whether operands are taken as they are
        self._extras: list[Node] | None = None
        self._graph: Graph | None = None

    def new_side(self) -> Side:
        return Side(next(self._numbers), self.side, self._interpreter.graph)

    # Nodes

    def add_node(self, graph: Graph, call: tuple[Any, ...], make: Callable[[], Node]) -> Node:
        tape = self.tapes[graph]
        if self._extras is None and tape.is_replaying:
            node = tape.next_node(*call)
            self.replayed.setdefault(node, dict(node.meta))
            fx_nodes.forget_example(node)  # dynamo expects a new node
            return node
        node = make()
        if self.side.number:
            tag_with_side(node, self.side.number)
        if self._extras is None:
            tape.events.append(node)
            self.side.calls.append(node)
        else:
            self._extras.append(node)
        return node

    def emit(self, function: Callable[..., Any], *args: Any) -> Node:
        node = self._interpreter.append(self._graph or self._interpreter.graph, function, *args)
        self._interpreter.run(node)
        return node

    def restore_replayed(self) -> None:
        for node, meta in self.replayed.items():
            node.meta = meta
        self.replayed.clear()

    @contextlib.contextmanager
    def working_for(
        self, side: Side, extras: list[Node] | None = None, graph: Graph | None = None
    ) -> Iterator[None]:
        """New nodes belong to `side`, and read the very nodes that they are given. With `extras`
        they go there, and not on the tape."""
        before = self.side, self._is_literal, self._extras, self._graph
        self.side, self._is_literal, self._extras, self._graph = side, True, extras, graph
        try:
            yield
        finally:
            self.side, self._is_literal, self._extras, self._graph = before

    def _making_for(self, side: Side, *operands: Node) -> contextlib.AbstractContextManager[None]:
        """In the side's graph, unless an operand is made inside a checkpoint there."""
        graphs = {side.graph, *(each.graph for each in operands)}
        around = self._interpreter.enclosing_graphs(self._interpreter.graph)
        return self.working_for(
            side, side.extras, next((x for x in around if x in graphs), side.graph)
        )

    def _has_count(self, side: Side, formula: Any) -> bool:
        around = self._interpreter.enclosing_graphs(self._interpreter.graph)
        return formula in side.counts and side.counts[formula].graph in around

    @property
    def is_bookkeeping(self) -> bool:
        return self._is_literal

    # What a side reads from outside

    def operand(self, node: Node) -> Node:
        return node if self._is_literal else self.seen_from(self.side, node)

    def seen_from(self, side: Side, node: Node) -> Node:
        """What stands for `node` on `side`."""
        value = example_of(node)
        is_data = isinstance(value, Tensor) or (
            isinstance(value, symbols.SYMBOLIC) and symbols.counts_in(value)
        )
        if not is_data or side_of(node) == side.number:
            return node
        chain = list(side.and_outer())
        owner = next((x for x in chain if x.number == side_of(node)), None)
        if owner is None or fake.is_erased(node):
            raise Refusal(LEAKS_OUT_OF_A_SIDE, USE_WHERE)
        if node.graph not in self._interpreter.enclosing_graphs(side.graph):
            if symbols.counts_in(value) & {x for each in chain for x in each.counts}:
                raise Refusal("an autograd.Function gets a selection on one side", USE_WHERE)
            return node  # an input of a subgraph, whose call gets the side's own copy
        if isinstance(value, Tensor):
            return self._copy_on(side, node, chain[: chain.index(owner)])
        return self.formula(side, symbols.expression(value))

    def _copy_on(self, side: Side, node: Node, inner_sides: list[Side]) -> Node:
        key, source = id(example_of(node)), node
        if key not in side.copies:
            for each in reversed(inner_sides[1:]):
                found = each.copies.get(id(example_of(source)))
                source = found.local if found else source
            outer = example_of(source)
            if id(outer) not in side.copies:
                side.copies[id(outer)] = self._copy(side, source)
            side.copies[key] = side.copies[id(outer)]
            for each in inner_sides:
                if each.number == side_of(source):
                    break
                each.views[memory_of(outer)].add(id(outer))
        return side.copies[key].local

    def _copy(self, side: Side, source: Node) -> Copy:
        outer = example_of(source)
        if not fake.is_plain_example(outer):
            raise Refusal("one side of a branch reads a sparse tensor or a subclass", USE_WHERE)
        layout = []
        if symbols.counts_in(outer):
            layout = [[self.size(side, x) for x in each] for each in (outer.shape, outer.stride())]
        with self._making_for(side):
            local = self.emit(marks.enter, source, side.number, *layout)
        self.on_copy(example_of(local), outer)
        return Copy(source, local, placement_of(example_of(local)), example_of(local).grad_fn)

    # Counts

    def size(self, side: Side, size: Any) -> Node | int:
        found = symbols.with_replacements(self.shape_env, symbols.expression(size))
        return int(found) if found.is_Integer else self.formula(side, found)

    def formula(self, side: Side, formula: Any) -> Node:
        """A node of `side` for a formula in symbols that it can see."""
        if not self._has_count(side, formula):
            used = sorted(formula.free_symbols, key=str)
            operands = [self._symbol(side, each) for each in used]
            if formula.is_Symbol:
                return operands[0]
            with self._making_for(side, *operands):
                side.counts[formula] = self.emit(formulas.as_function(formula, used), *operands)
        return side.counts[formula]

    def _symbol(self, side: Side, symbol: Any) -> Node:
        if not self._has_count(side, symbol):
            outer = list(side.and_outer())[1:]
            nearest = next((each for each in outer if each.knows_of(symbol)), None)
            known = nearest and self._symbol(nearest, symbol)
            if known and not symbols.stands_for(example_of(known), symbol):
                side.counts[symbol] = self.seen_from(side, known)
            else:
                self._read_symbol(side, symbol)
            self._tell_fact(side)
        return side.counts[symbol]

    def _read_symbol(self, side: Side, symbol: Any) -> None:
        holder, dim = self.holder_of(side, symbol)
        is_outer = side_of(holder) != side.number and symbols.counts_in(symbol)
        with self._making_for(side, holder):
            node = holder if dim is None else self.emit(torch.ops.aten.sym_size.int, holder, dim)
            if is_outer or isinstance(example_of(node), torch.SymBool):
                dtype = torch.int64 if symbol.is_integer else torch.float64
                node = self.emit(marks.new_number, node, self.device_of(holder), dtype)
                symbols.copy_range(self.shape_env, symbol, symbols.expression(example_of(node)))
        side.counts[symbol] = node

    def _tell_fact(self, side: Side) -> None:
        """Only once the side uses one of its counts."""
        if side.fact is not None and side.fact.free_symbols & set(side.counts):
            fact, side.fact = side.fact, None
            counts = {x: example_of(self._symbol(side, x)) for x in fact.free_symbols}
            local = fact.xreplace({x: symbols.expression(value) for x, value in counts.items()})
            symbols.assume(self.shape_env, local)

    def holder_of(self, side: Side, symbol: Any) -> tuple[Node, int | None]:
        """The first node that `side` can see whose value is `symbol`, or has it as a size."""
        visible = {each.number for each in side.and_outer()}
        graphs = self._interpreter.enclosing_graphs(self._interpreter.graph)
        for node in (each for graph in reversed(list(graphs)) for each in graph.nodes):
            value = example_of(node)
            if isinstance(value, symbols.SYMBOLIC) and symbols.stands_for(value, symbol):
                if side_of(node) in visible:
                    return node, None
            elif isinstance(value, Tensor) and side_of(node) in visible:
                for dim, size in enumerate(value.shape if fake.is_plain_example(value) else ()):
                    if symbols.stands_for(size, symbol):
                        return node, dim
        raise Refusal("a branch needs a count that is the size of no tensor", USE_WHERE)

    def device_of(self, node: Node) -> torch.device:
        """Of a tensor, or of the one that a number was read from."""
        if isinstance(value := example_of(node), Tensor):
            return value.device
        if node.target is marks.new_number:
            return node.args[1]  # type: ignore[return-value]
        with_data = (x for x in node.all_input_nodes if symbols.counts_in(example_of(x)))
        tensors = (x for x in node.all_input_nodes if isinstance(example_of(x), Tensor))
        source = next(tensors, None) or next(with_data, None)
        return self.device_of(source) if source else torch.device("cpu")

    def as_tensor(self, node: Node) -> Node:
        value = example_of(node)
        if isinstance(value, Tensor):
            return node
        return self.emit(marks.as_tensor, node, self.device_of(node), dtype_of(value))
