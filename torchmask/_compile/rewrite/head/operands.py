"""What a head takes from the rest of the graph, and how that is brought to the product's rows."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs.formulas import as_function
from torchmask._compile.ir import effects
from torchmask._compile.ir.calls import counts_in_shape, is_foreign, unchanged_between
from torchmask._compile.ir.tags import side_of
from torchmask._compile.rewrite import row_calls
from torchmask._compile.rewrite.head.rows import Cone, Move
from torchmask._compile.rewrite.row_calls import Effect

_MOST_MOVED = 100  # more would be a model of its own


class Given:
    """The values of nodes and of sizes, while the rewritten graph is traced."""

    def __init__(
        self, nodes: Sequence[Node], sizes: dict[Any, Node], values: Sequence[Any]
    ) -> None:
        self._values, self._sizes = dict(zip(nodes, values, strict=True)), sizes
        self._made: dict[int, Tensor] = {}

    def __getitem__(self, node: Node) -> Any:
        return self._values[node]

    def shape(self, formulas: Iterable[Any]) -> list[Any]:
        known = [self[each] for each in self._sizes.values()]
        return [
            int(each) if each.is_Integer else as_function(each, list(self._sizes))(*known)
            for each in map(sympy.sympify, formulas)
        ]

    def once(self, recipe: "Recipe") -> Tensor:
        if id(recipe) not in self._made:
            self._made[id(recipe)] = recipe.make(self)
        return self._made[id(recipe)]


class Recipe(NamedTuple):
    """Makes a matrix with a row for each row of some value, from these nodes."""

    make: Callable[[Given], Tensor]
    nodes: frozenset[Node]


def by_row(node: Node, lead: Sequence[Any], has_tail: bool) -> Recipe:
    """`node`, which broadcasts to the sizes `lead` and, with `has_tail`, one more."""

    def make(given: Given) -> Tensor:
        value = given[node] if has_tail and given[node].dim() else given[node][..., None]
        return value.expand(*given.shape(lead), value.shape[-1]).reshape(-1, value.shape[-1])

    return Recipe(make, frozenset([node]))


def uniform(value: bool, lead: Sequence[Any], device: torch.device) -> Recipe:
    """A column of one bool, for rows that lie in the sizes `lead`."""

    def make(given: Given) -> Tensor:
        return torch.full((math.prod(given.shape(lead)), 1), value, device=device)

    return Recipe(make, frozenset())


def mapped(function: Callable[..., Tensor], *recipes: Recipe) -> Recipe:
    nodes = frozenset().union(*(each.nodes for each in recipes))
    return Recipe(lambda given: function(*map(given.once, recipes)), nodes)


def before(moves: Sequence[Move], recipe: Recipe, filler: Any) -> Recipe:
    """For the rows as they were before `moves`, with `filler` for those that were left behind.

    After a selection, `recipe` is still for all the rows that it selected from.
    """

    def make(given: Given) -> Tensor:
        value = given.once(recipe)
        for shape, index in reversed(moves):
            width = value.shape[1]
            if isinstance(index, Node):
                blank = value.new_full((), filler)
                value = torch.where(given[index].reshape(-1, 1), value, blank)
                continue
            whole = value.new_full((*given.shape(shape), width), filler)
            whole[index] = value.reshape(whole[index].shape)
            value = whole.reshape(-1, width)
        return value

    masks = (each.index for each in moves if isinstance(each.index, Node))
    return Recipe(make, recipe.nodes.union(masks))


def after(moves: Sequence[Move], value: Tensor, given: Given) -> Tensor:
    """The rows of a matrix that the slices among `moves` take."""
    for shape, index in moves:
        if not isinstance(index, Node):
            width = value.shape[1]
            value = value.reshape(*given.shape(shape), width)[index].reshape(-1, width)
    return value


class Hoisting:
    """The rewritten head runs where the product did, so what it reads must be made before that."""

    def __init__(self, cone: Cone) -> None:
        self._cone, self._tried = cone, 0
        self._may_move = functools.cache(self._may_move)  # type: ignore[method-assign]

    def is_available(self, node: Node, reader: Node) -> bool:
        """Whether `node` can have, at the product, the value that `reader` sees."""
        product = self._cone.product
        first, last = sorted([product, reader])  # another head may come before this one
        is_there = node < product or self._may_move(node)
        return is_there and unchanged_between(first, last, [node], in_any_mode=True)

    def _may_move(self, node: Node) -> bool:
        call, value = row_calls.call_of(node), example_of(node)
        if node in self._cone.rows or side_of(node) or counts_in_shape(node) or value is None:
            return False
        if is_foreign(node.target) or (call is None and inspect.isfunction(node.target)):
            return False
        self._tried += 1
        has_effects = effects.effects_of(node).written or effects.draws_numbers(node)
        if self._tried > _MOST_MOVED or has_effects:
            return False
        # Under another grad mode or autocast, it must come out the same.
        inputs = [x for x in map(example_of, node.all_input_nodes) if isinstance(x, Tensor)]
        is_plain = call and call.effect in (Effect.CONVERTS, Effect.RESHAPES, Effect.INDEXES)
        is_exact = not any(
            x.requires_grad or (x.is_floating_point() and not is_plain) for x in inputs
        )
        if not (is_exact or unchanged_between(self._cone.product, node, [])):
            return False
        return all(self.is_available(each, node) for each in node.all_input_nodes)

    def hoist(self, nodes: Iterable[Node]) -> None:
        product = self._cone.product
        for node in sorted(nodes):
            if node > product:
                self.hoist(node.all_input_nodes)
                product.prepend(node)
