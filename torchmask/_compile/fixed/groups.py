"""What the pass must know of a joint graph before it starts."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchmask._compat import symbols
from torchmask._compile.branches.ops import ENTER, RESIZE
from torchmask._compile.fixed.rules import checks_for_itself, is_source
from torchmask._compile.graph import is_foreign


@dataclass(eq=False)
class Group:
    """Nodes that share a count, in the order of the graph. They are padded or left together."""

    nodes: list[Node]


def counts_at(node: Node) -> set[Any]:
    return symbols.counts_in([each.meta.get("val") for each in (node, *node.all_input_nodes)])


def find_groups(graph: Graph) -> list[Group]:
    """The nodes that the pass must replace."""
    parents: dict[Any, Any] = {}  # a union-find over nodes and counts

    def root(key: Any) -> Any:
        while parents.setdefault(key, key) != key:
            parents[key] = key = parents[parents[key]]
        return key

    members = []
    for node in graph.nodes:
        # A count that was taken to equal a constant no longer shows in the traced values.
        numbers = [x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), Tensor)]
        links = [*counts_at(node), *(each for each in numbers if each in parents)]
        if links or is_source(node) or checks_for_itself(node) or node.target is RESIZE:
            members.append(node)
            own = root(node)
            for link in links:
                parents[root(link)] = own
    groups = defaultdict(list)
    for node in members:
        groups[root(node)].append(node)
    return [Group(each) for each in groups.values()]


def _is_pure(node: Node) -> bool:
    tags = getattr(node.target, "tags", None)
    return node.target is operator.getitem or (
        tags is not None
        and not is_foreign(node.target)
        and torch.Tag.nondeterministic_seeded not in tags
        and not node.is_impure()
        and "empty" not in str(node.target)
    )


def first_equal_nodes(graph: Graph) -> dict[Node, Node]:
    """For each node, the first one with the same value. The graph is functional but for its end."""
    first: dict[Node, Node] = {}
    by_formula: dict[str, Node] = {}
    for node in graph.nodes:
        formula = f"{node.target}{map_arg((node.args, node.kwargs), first.__getitem__)!r}"
        first[node] = by_formula.setdefault(formula, node) if _is_pure(node) else node
        if node.target is ENTER:
            first[node] = first[node.all_input_nodes[0]]
    return first
