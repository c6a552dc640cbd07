"""On the joint graph: makes a side that is not taken harmless, and removes the marks of sides."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchmask._compat import aot, dynamo, joint, symbols
from torchmask._compile import effects
from torchmask._compile.branches import harmless
from torchmask._compile.branches.ops import (
    ENTER,
    LEAVE,
    MARKER,
    RESIZE,
    TIE,
    choose,
    enter,
    is_taken,
    leave,
    write_back,
)
from torchmask._compile.graph import side_of, tag_with_side
from torchmask._compile.notes import DRAWS_DIFFER, Entry, Failure, entry_at
from torchmask._compile.spread import in_turn, in_turn_along

_GOES_STALE = "torchmask_goes_stale"


def _is_tensor(node: Node) -> bool:
    return not isinstance(node.meta.get("val"), (*symbols.SYMBOLIC, int, float))


def _needs_its_side(node: Node) -> bool:
    return _is_tensor(node) and (not harmless.is_known(node) or any(harmless.safe_operands(node)))


def _idle_index(tracer: joint.Tracer, node: Node, operand: Node, index: Tensor) -> Tensor | None:
    """If `node` writes by this index, one that spreads those writes."""
    dims = harmless.dims_written_by(node)
    if operand not in dims or index.dim() == 0:
        return None
    shape = tracer.adopt(node.all_input_nodes[0]).shape
    sizes = [torch.sym_max(shape[dim], 1) for dim in dims.values()]
    if node.args[2] is operand and index.dim() > 1:
        return in_turn_along(index, dims[operand], sizes[0])
    together = torch.broadcast_shapes(*(tracer.adopt(each).shape for each in dims))
    return in_turn(together, sizes, index.device)[list(dims).index(operand)].to(index.dtype)


def _rivals_of(side: int, parents: dict[int, int]) -> Iterator[int]:
    """The other side of its branch, and of each branch that it is in."""
    while side:
        yield side ^ 1
        side = parents.get(side, 0)


def mark_copies_that_go_stale(nodes: list[Node]) -> None:
    """On dynamo's graph: a side's copy of a tensor that the code writes to later, and a merged
    tensor that it writes to."""
    writers = [each for each in nodes if effects.effects_of(each).written]
    parents: Any = {each.args[3]: each.args[4] for each in nodes if each.target is is_taken}
    for node in (each for each in nodes if each.target in (enter, choose, leave)):
        later = [each for each in writers if each.graph is node.graph and each > node]
        if node.target is enter:  # a write of the other side is not for this one to see
            apart = {side_of(node), *_rivals_of(side_of(node), parents)}
            later = [x for x in later if not (x.target is write_back and x.args[3] in apart)]
        written = dynamo.example_of(node.args[0] if node.target is enter else node)
        if effects.is_written(later, [written]):
            joint.tag(node, _GOES_STALE, True)


def _one_tensor_with(node: Node) -> Iterator[Node]:
    """The nodes for which eager code has the memory that a border stands for."""
    yield node
    if node.target in (ENTER, LEAVE, RESIZE) or getattr(node.target, "is_view", False):
        yield from _one_tensor_with(node.all_input_nodes[0])


def _is_read_in_backward(node: Node) -> bool:
    views = (each for each in node.users if getattr(each.target, "is_view", False))
    readers = (x for x in node.users if _is_tensor(x) and x.target not in (ENTER, LEAVE, TIE))
    return any(map(joint.is_backward, readers)) or any(map(_is_read_in_backward, views))


class Sides:
    """The sides of a joint graph, by number. 0 is the code outside all of them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._markers: dict[int, Node] = {}
        self._chains: dict[int, tuple[int, ...]] = {0: (0,)}
        self._escaped: dict[Node, int] = {}
        for node in graph.find_nodes(op="call_function", target=joint.ASSERT):
            if (message := str(node.args[1])).startswith(MARKER):
                side, parent = map(int, message.removeprefix(MARKER).split())
                self._markers[side] = node
                self._chains[side] = (*self._chains[parent], side)

    def __bool__(self) -> bool:
        return bool(self._markers)

    def chain(self, side: int) -> tuple[int, ...]:
        """From the outermost to `side` itself."""
        return self._chains[side]

    def taken(self, side: int) -> Node:
        return self._markers[side].args[0]  # type: ignore[return-value]

    def marker(self, side: int) -> Node:
        return self._markers[side]

    def innermost(self, sides: Any) -> int:
        return max(sides, key=lambda each: len(self._chains[each]), default=0)

    def _around(self, sides: list[int]) -> int:
        """The innermost side that all of these are in."""
        levels = zip(*(self._chains[each] for each in set(sides)), strict=False)
        return [level[0] for level in levels if len(set(level)) == 1][-1]

    def assign(self) -> None:
        """Forward nodes have their sides from dynamo's graph. In backward, a node is on the side
        without which its gradient does not exist."""
        gradients, backward = set(joint.tangents_of(self._graph)), set[Node]()
        for node in self._graph.nodes:
            if not (joint.is_backward(node) or joint.has_lost_its_tags(node)):
                continue
            operands = list(filter(_is_tensor, node.all_input_nodes))
            if not (operands or joint.is_backward(node)):  # a tensor of one side's own count
                operands = node.all_input_nodes
            if joint.is_backward(node) or backward.intersection(operands):
                backward.add(node)
            sides = [side_of(each) for each in operands if each not in gradients]
            if incoming := [side_of(each) for each in operands if each in gradients]:
                gradients.add(node)
                sides.append(self._around(incoming))
            if node.target in (ENTER, LEAVE):
                sides = [self._chains[node.args[1]][-1 if node.target is ENTER else -2]]
            tag_with_side(node, 0 if node.op == "placeholder" else self.innermost(sides))
        self._follow_users(without_a_side=backward - gradients)

    def _follow_users(self, without_a_side: Collection[Node] = ()) -> None:
        """A node counts as on a side only if nothing outside the side reads it."""
        for node in reversed(self._graph.nodes):
            users = [x for x in node.users if _is_tensor(x) or x.target is joint.ITEM]
            sides: Any = [each.args[1] if each.target is LEAVE else side_of(each) for each in users]
            if not (sides and node in without_a_side):
                sides.append(side_of(node) if node.op == "call_function" else 0)
            side = self._around(sides)
            is_forward = node.op == "call_function" and not joint.is_backward(node)
            if side != side_of(node) and is_forward and _needs_its_side(node):
                self._escaped.setdefault(node, side_of(node))  # as an effect does, by its token
            tag_with_side(node, side)

    def _nodes_on_sides(self) -> list[Node]:
        is_a_marker = set(self._markers.values()).__contains__
        return [x for x in self._graph.nodes if side_of(x) and _is_tensor(x) and not is_a_marker(x)]

    def failures(self) -> Iterator[Failure]:
        self._follow_users()
        forward = (each for each in self._nodes_on_sides() if not joint.is_backward(each))
        unknown = {each: side_of(each) for each in forward if not harmless.is_known(each)}
        for node in (each for each in self._graph.nodes if each.target in (ENTER, LEAVE)):
            is_stale = joint.tag_of(node, _GOES_STALE) and not joint.is_backward(node)
            copied = _one_tensor_with(node) if node.target is LEAVE else [node]
            if is_stale and any(map(_is_read_in_backward, copied)):
                reason = "backward needs a tensor of this branch, which is written afterwards"
                yield Failure(entry_at(node, reason, "Write to a clone() of it."), [])
        for node, side in (unknown | self._escaped).items():
            name = joint.called_as(node) or joint.written_as(node)
            reason = f"{name} could fail or have an effect on a side that is not taken"
            advice = "Move it out of the branch, and give it harmless operands with torch.where."
            blamed = [self._markers[each] for each in self._chains[side][1:]]
            yield Failure(entry_at(node, reason, advice), blamed)

    def draws(self) -> list[Entry]:
        seeded = torch.Tag.nondeterministic_seeded
        nodes = self._nodes_on_sides()
        return [
            entry_at(x, DRAWS_DIFFER)
            for x in nodes
            if seeded in getattr(x.target, "tags", ()) and harmless.draws(x)
        ]

    def gate_operands(self, exports: bool) -> None:
        """Where its side is not taken, an assert holds, an index is in range and a divisor is 1."""
        tracer = joint.Tracer(self._graph)

        def gated(node: Node, safe: Any, operand: Node) -> Node:
            if not isinstance(operand.meta.get("val"), Tensor):
                return operand
            with tracer.in_place_of(node, like=node):
                taken, value = tracer.adopt(self.taken(side_of(node))), tracer.adopt(operand)
                spreads = exports or not value.is_cpu
                idle = _idle_index(tracer, node, operand, value) if spreads else None
                idle = value.new_full((), safe) if idle is None else idle
                return tracer.node_of(torch.where(taken, value, idle))

        for node in self._nodes_on_sides():
            marker = self._markers[side_of(node)]
            if node.target is joint.ASSERT and node < marker:
                marker.append(node)
            for position, safe in harmless.safe_operands(node):
                gate = functools.partial(gated, node, safe)
                node.update_arg(position, map_arg(node.args[position], gate))

    def remove_marks(self) -> None:
        graph, find = self._graph, functools.partial(self._graph.find_nodes, op="call_function")
        for side, marker in self._markers.items():
            aot.forbid_recomputing(self.taken(side))
            graph.erase_node(marker)
        for node in sorted([*find(target=ENTER), *find(target=LEAVE)]):
            joint.remove_copy(node)
        for node in (
            *find(target=torch.ops.aten.view.default),
            *find(target=joint.UNCHECKED_VIEW.default),
        ):
            if joint.is_backward(node):  # a gate makes an expanded gradient dense
                node.target = torch.ops.aten.reshape.default
        graph.eliminate_dead_code()
