"""The fixed-shape pass: replaces every selection in a joint graph by a padded tensor.

Nodes that share a count form a group. A group is padded as a whole, or left as it is.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torchmask._compat import joint, symbols
from torchmask._compile.fixed import bools, cost, rules
from torchmask._compile.fixed.context import Claim, Context, Options, is_dynamic
from torchmask._compile.fixed.layout import Padded
from torchmask._compile.notes import USE_PACK, USE_STATIC, Entry, Refusal, entry_at

Failures = list[tuple[Entry, list[Node]]]


def _counts_at(node: Node) -> set[Any]:
    return symbols.counts_in([each.meta.get("val") for each in (node, *node.all_input_nodes)])


def _groups(graph: Graph) -> dict[Node, list[Node]]:
    """For each node that the pass must replace, its group, in the order of the graph."""
    leaders: dict[Any, Any] = {}

    def leader(key: Any) -> Any:
        while leaders.setdefault(key, key) != key:
            leaders[key] = key = leaders[leaders[key]]
        return key

    members = []
    for node in graph.nodes:
        links: list[Any] = [*_counts_at(node)]
        # A count that was taken to equal a constant no longer shows in the traced values.
        links += [
            x
            for x in node.all_input_nodes
            if x in leaders and not isinstance(x.meta.get("val"), Tensor)
        ]
        if links or rules.is_source(node):
            members.append(node)
            own = leader(node)
            for link in links:
                leaders[leader(link)] = own
    groups = defaultdict(list)
    for node in members:
        groups[leader(node)].append(node)
    return {node: groups[leader(node)] for node in members}


def _equal_nodes(graph: Graph) -> dict[Node, Node]:
    """For each node, the first one with the same value. The graph is functional but for its end."""
    first: dict[Node, Node] = {}
    by_formula: dict[str, Node] = {}
    for node in graph.nodes:
        tags = getattr(node.target, "tags", None)
        is_pure = node.target is operator.getitem or (
            tags is not None
            and torch.Tag.nondeterministic_seeded not in tags
            and not node.is_impure()
            and "empty" not in str(node.target)
        )
        formula = f"{node.target}{map_arg((node.args, node.kwargs), first.__getitem__)!r}"
        first[node] = by_formula.setdefault(formula, node) if is_pure else node
    return first


def _with_strides_of(traced: Tensor, tensor: Tensor) -> Tensor:
    """Later views were traced for these strides."""
    wanted = [symbols.expression(each) for each in traced.stride()]
    if (
        symbols.counts_in(wanted)
        or 0 in wanted
        or wanted == list(map(symbols.expression, tensor.stride()))
    ):
        return tensor
    order = sorted(range(traced.dim()), key=lambda dim: -symbols.hint(traced.stride(dim)))
    return (
        tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
    )


def _inherits_a_size(node: Node, doubtful: set[Node]) -> bool:
    """Whether `node` may have its shape from one of `doubtful`."""
    operands = node.all_input_nodes
    if not doubtful.intersection(operands):
        return False
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return True
    shapes = [str(getattr(x.meta.get("val"), "shape", "")) for x in operands if x not in doubtful]
    return str(getattr(node.meta["val"], "shape", None)) not in shapes


class _Run:
    """One walk over the graph. It only adds nodes, until `commit`."""

    def __init__(self, graph: Graph, groups: dict[Node, list[Node]], options: Options) -> None:
        self.graph, self.groups, self.options = graph, groups, options
        self.original = list(graph.nodes)
        self.tracer = joint.Tracer(graph)
        self.cx = Context(options, self.tracer)
        self.cx.equal_nodes = _equal_nodes(graph)
        self.values: dict[Node, Any] = {}
        self.replacements: dict[Node, Node] = {}
        self.added: dict[Node, list[Node]] = defaultdict(list)  # by the first node of a group
        self.births: dict[Any, Node] = {}  # of our symbols
        self.failures: dict[Node, Entry] = {}  # likewise by the first node

    def fail(self, at: Node, reason: str, advice: str) -> None:
        group = self.groups[at]
        place = (
            at
            if at.meta.get("stack_trace")
            else next((x for x in group if x.meta.get("stack_trace")), at)
        )
        self.failures.setdefault(group[0], entry_at(place, reason, advice))

    def walk(self) -> None:
        for node in self.graph.find_nodes(op="placeholder"):
            size = node.meta.get("val")
            if isinstance(size, torch.SymInt) and node not in self.groups:
                self.cx.counts.sizes[symbols.expression(size)] = self.tracer.adopt(node)
        for node in self.original:
            if _inherits_a_size(node, self.cx.assumed_sizes):
                self.cx.assumed_sizes.add(node)
            if node in self.groups and self.groups[node][0] not in self.failures:
                self.attempt(node, node, partial(self.replace, node))
        self.settle_claims()
        if not self.options.static and self.options.capacity is None:
            self.weigh()

    def attempt(self, node: Node, before: Node, work: Callable[[], None]) -> None:
        last = before.prev
        try:
            with self.tracer.in_place_of(before, like=node):
                work()
        except Refusal as refusal:
            self.fail(node, refusal.reason, refusal.advice)
        except Exception as error:  # torch.compile's own way is still open
            problem = next(iter(str(error).splitlines()), "")
            self.fail(
                node,
                f"the rule for {self.cx.name()} failed: {type(error).__name__}: {problem[:200]}",
                USE_PACK,
            )
        while (last := last.next) is not before:
            self.added[self.groups[node][0]].append(last)
        for symbol in self.cx.counts.values:
            self.births.setdefault(symbol, node)

    def load(self, node: Node) -> Any:
        if node not in self.values:
            value = node.meta.get("val")
            if isinstance(value, Tensor):
                self.values[node] = Padded.whole(self.tracer.adopt(node))
            else:
                return (
                    value
                    if isinstance(value, symbols.SYMBOLIC) and is_dynamic(value)
                    else self.tracer.adopt(node)
                )
        value = self.values[node]
        if isinstance(value, symbols.SYMBOLIC) and not is_dynamic(value):
            return self.cx.number(value)
        if isinstance(value, Padded):  # within one operator, equal lengths share a layout
            for dim, layout in enumerate(value.layouts):
                if layout:
                    value = self.cx.moved(
                        value, dim, self.cx.nearby.setdefault(layout.length, layout)
                    )
        return value

    def replace(self, node: Node) -> None:
        cx, traced = self.cx, node.meta.get("val")
        cx.node, cx.nearby = node, {}
        if node.op == "output" and all(  # only their strides or offsets had a count in them
            each in self.replacements
            for each in node.all_input_nodes
            if symbols.counts_in(each.meta.get("val"))
        ):
            return
        if node.op != "call_function":
            raise Refusal("a size that depends on data enters or leaves the graph", USE_PACK)
        if node.target in joint.SIZE_ASSERTS:
            return  # the ShapeEnv has these too, and more
        if isinstance(traced, (*symbols.SYMBOLIC, int, float)) and node.target is not joint.ITEM:
            self.values[node] = traced
            return
        if node.target is operator.getitem:
            whole: Any = node.args[0]
            result = self.values[whole][node.args[1]]
        else:
            tensors = [
                x
                for x in (*(each.meta.get("val") for each in node.all_input_nodes), traced)
                if isinstance(x, Tensor)
            ]
            cx.device = next(
                (each.device for each in tensors if not each.is_cpu), torch.device("cpu")
            )
            args, options = map_arg((node.args, node.kwargs), self.load)
            result = self.finish(rules.rule_for(cx, args)(cx, *args, **options), traced)
        self.values[node] = result
        if isinstance(result, Padded) and not any(result.layouts):
            self.replacements[node] = self.tracer.node_of(result.data)

    def finish(self, result: Any, traced: Any) -> Any:
        """Gives what a rule returned the layouts, dtype and strides of the traced result."""
        cx = self.cx
        if isinstance(traced, (list, tuple)):
            return [self.finish(*pair) for pair in zip(result, traced, strict=True)]
        if not isinstance(traced, Tensor) or result is None:
            return traced if isinstance(traced, (*symbols.SYMBOLIC, int, float)) else None
        if isinstance(result, Tensor):
            result = Padded(result, [cx.layout_for(size) for size in traced.shape])
        if result.data.device != traced.device:
            cx.refuse("moves a selection or its count to another device")
        for dim, size in enumerate(traced.shape):
            layout = result.layouts[dim]
            if layout and not is_dynamic(size):
                cx.assumed_sizes.add(cx.node)
                whole = cx.packed(symbols.expression(size), cx.number(size))
                result = cx.moved(result, dim, whole).with_layout(dim, None)
            elif is_dynamic(size):
                layout = cx.layout_at(result, dim)
                cx.bind(size, layout.length)
                cx.known.setdefault(layout.length, layout)
                result = result.with_layout(dim, layout)
            layout = result.layouts[dim]
            wanted = layout.slots if layout else size
            if (
                symbols.expression(wanted) - symbols.expression(result.data.shape[dim])
            ).expand() != 0:
                cx.refuse("has no rule for these sizes")
        data = result.data.to(traced.dtype)
        return Padded(
            data if any(result.layouts) else _with_strides_of(traced, data), result.layouts
        )

    def settle_claims(self) -> None:
        counts, shape_env = self.cx.counts, self.tracer.shape_env
        promised = {symbols.current(shape_env, fact) for fact in self.options.promised}
        claims = {claim.fact: (claim, False) for claim in reversed(self.cx.claims)}
        for fact in {
            symbols.current(shape_env, x) for x in symbols.assumptions(shape_env)
        } | promised:
            own = symbols.counts_in(fact)
            if own and own <= set(
                counts.meanings
            ):  # any other is about dead code, or a failed group
                ours = counts.translate(fact)
                last = max(
                    (self.births[x] for x in ours.free_symbols & set(self.births)), default=None
                )
                if last is not None or ours is not symbols.expression(True):
                    at = last or next(x for x in self.groups if own & _counts_at(x))
                    claims.setdefault(ours, (Claim(ours, at), fact not in promised))
        for claim, is_torchs in sorted(
            claims.values(), key=lambda each: (each[0].node, str(each[0].fact))
        ):
            if self.groups[claim.node][0] in self.failures or counts.proves(claim.fact, is_torchs):
                continue
            wording = (
                f"tracing assumed {claim.fact}, where a count is how many positions a mask selects"
            )
            if not self.options.static:
                self.fail(claim.node, wording, USE_STATIC)
                continue
            # As early as its counts exist, so that the forward pass has it.
            born = max(
                (self.births[x] for x in claim.fact.free_symbols & set(self.births)),
                default=claim.node,
            )
            self.attempt(born, born.next, partial(counts.require, claim.fact, wording))

    def weigh(self) -> None:
        for first, added in self.added.items():
            group = self.groups[first]
            values = (each.meta.get("val") for each in added)
            on_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in values)
            is_dynamic_at_all = any(map(_counts_at, group))
            if is_dynamic_at_all and not cost.is_worth_it(group, added, on_gpu):
                advice = (
                    "Pass capacity= to bound the selected rows, or static=True to pad them anyway."
                )
                self.fail(first, "padding would cost more than the graph break does", advice)

    def commit(self) -> None:
        for node, new in self.replacements.items():
            node.replace_all_uses_with(new)
        for node in reversed(self.original):
            if node in self.groups and node.op != "output":
                if (
                    isinstance(self.values.get(node), (*symbols.SYMBOLIC, int, float))
                    and node.users
                ):
                    node.replace_all_uses_with(self.values[node])
                self.graph.erase_node(node)
        if self.options.generates_code:
            bools.recompute_in_backward(x for added in self.added.values() for x in added)
        self.graph.eliminate_dead_code()

    def roll_back(self) -> None:
        original = set(self.original)
        for node in reversed(self.graph.nodes):
            if node not in original:
                self.graph.erase_node(node)


def _in_subgraphs(graph: Graph) -> Failures:
    owner = graph.owning_module
    parts = (
        [each for each in owner.modules() if isinstance(each, GraphModule) and each is not owner]
        if owner
        else []
    )
    nodes = [node for part in parts for node in part.graph.nodes if _counts_at(node)]
    reason = "a selection is inside torch.cond or a like operator"
    return [(entry_at(nodes[0], reason, USE_PACK), nodes)] if nodes else []


def pad(graph: Graph, options: Options, give_up: Callable[[Failures], None]) -> list[Entry]:
    """Returns what it padded. `give_up` gets what it cannot, and raises unless it may stay."""
    graph.eliminate_dead_code()
    give_up(_in_subgraphs(graph))
    groups = _groups(graph)
    while groups:
        run = _Run(graph, groups, options)
        run.walk()
        if not run.failures:
            sources = (
                node for node in groups if rules.is_source(node) and not joint.is_backward(node)
            )
            entries = [entry_at(node, rules.describe(node, options)) for node in sources]
            run.commit()
            return entries
        run.roll_back()
        give_up([(entry, groups[first]) for first, entry in run.failures.items()])
        groups = {node: group for node, group in groups.items() if group[0] not in run.failures}
    return []
