"""The fixed-shape pass: replaces each selection in a joint graph by a padded tensor."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch.fx import Graph, GraphModule

from torchmask._compat import joint
from torchmask._compile.branches.gating import Sides
from torchmask._compile.fixed import cost, rules
from torchmask._compile.fixed.context import Options
from torchmask._compile.fixed.groups import Group, counts_at, find_groups
from torchmask._compile.fixed.walk import Walk
from torchmask._compile.notes import DRAWS_DIFFER, USE_PACK, Entry, Failure, entry_at

_TOO_COSTLY = (
    "padding would cost more than the graph break does",
    "Pass capacity= to bound the selected rows, or static=True to pad them anyway.",
)


def pad(
    graph: Graph, options: Options, sides: Sides, retry_without: Callable[[Iterable[Failure]], None]
) -> list[Entry]:
    """Returns what it padded. If `retry_without` returns, the failed groups stay as they are."""
    retry_without(_selections_in_subgraphs(graph))
    groups = find_groups(graph)
    while groups:
        walk = Walk(graph, groups, options, sides)
        walk.run()
        if not options.static and options.capacity is None:
            _fail_costly_groups(walk)
        if not walk.failures:
            entries = _describe(groups, options)
            walk.commit()
            return entries
        walk.roll_back()
        retry_without(Failure(entry, group.nodes) for group, entry in walk.failures.items())
        groups = [group for group in groups if group not in walk.failures]
    return []


def _selections_in_subgraphs(graph: Graph) -> Iterator[Failure]:
    owner = graph.owning_module
    inner = [each for each in owner.modules() if each is not owner] if owner else []
    nodes = (node for each in inner if isinstance(each, GraphModule) for node in each.graph.nodes)
    if found := list(filter(counts_at, nodes)):
        reason = "a selection is inside torch.cond or a like operator"
        yield Failure(entry_at(found[0], reason, USE_PACK), found)


def _fail_costly_groups(walk: Walk) -> None:
    for group, added in walk.added.items():
        has_counts = group not in walk.failures and any(map(counts_at, group.nodes))
        if has_counts and not cost.is_worth_it(group.nodes, added):
            walk.fail(group.nodes[0], *_TOO_COSTLY)


def _describe(groups: list[Group], options: Options) -> list[Entry]:
    forward = [node for group in groups for node in group.nodes if not joint.is_backward(node)]
    draws = [
        x for x in forward if torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ())
    ]
    return [
        *(entry_at(node, DRAWS_DIFFER) for node in draws),
        *(entry_at(x, rules.describe(x, options)) for x in forward if rules.is_source(x)),
    ]
