"""Which rows of a head's values are read.

A need is a recipe for a column of bools, or None for all rows. It flows back from the calls that
ignore rows: a value's row is needed if any call reads it there, and needs its own result's row.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs import symbols
from torchmask._compat.graphs.shapes import broadcasts_to, is_known_one
from torchmask._compile.ir.calls import plain_example_of
from torchmask._compile.ir.tags import side_of
from torchmask._compile.rewrite import row_calls
from torchmask._compile.rewrite.head.operands import Hoisting, Recipe, before, mapped, uniform
from torchmask._compile.rewrite.head.rows import Cone, formulas, value_of
from torchmask._compile.rewrite.row_calls import Effect


class Need(NamedTuple):
    rows: Recipe | None
    blamed: Node | None = None  # if all rows are needed, a call that reads them


def _both(a: Recipe | None, b: Recipe | None) -> Recipe | None:
    return mapped(operator.and_, a, b) if a and b else a or b


def _either(a: Recipe, b: Recipe) -> Recipe:
    return a if a is b else mapped(operator.or_, a, b)


class Readers:
    def __init__(self, cone: Cone, hoisting: Hoisting) -> None:
        self._cone, self._hoisting = cone, hoisting
        self.products: list[tuple[Node, Node, Node]] = []  # each with its value and its mask
        self.gates: dict[Node, Recipe] = {}  # calls with trained operands, and their needed rows
        self.ignores_any = False
        self._needs: dict[Node, Need] = {}
        for node in reversed(cone.rows):
            if not cone.rows[node].is_wide:
                self._needs[node] = self.need_of(node, node.users)

    def need_of(self, node: Node, users: Iterable[Node]) -> Need:
        """Of a value that is not wide, by these of its users."""
        users = [x for x in users if not row_calls.reads_only_the_shape(x)]
        if self._cone.is_total(node) or self._cone.rows[node].selection:
            return Need(None, node)
        needs = [self._need_by(node, each) for each in users]
        if everything := next((each for each in needs if each.rows is None), None):
            return everything
        rows = [each.rows for each in needs if each.rows] or [self._nothing(node)]
        return Need(functools.reduce(_either, rows))

    def _nothing(self, node: Node) -> Recipe:
        return uniform(False, formulas(self._cone.rows[node].lead), value_of(node).device)

    def _need_by(self, node: Node, user: Node) -> Need:
        cone, later = self._cone, self._needs.get(user, Need(None, user))
        if user in cone.rows and cone.rows[user].is_wide:
            return Need(self._nothing(node))  # the operator does that work, on its own rows
        if later.rows and user in cone.moves:
            later = Need(before([cone.moves[user]], later.rows, False))
        if (rows := later.rows) and self.trained_operands(user):
            if cone.calls[user].name == "masked_fill":  # its value has no rows to gate
                later = Need(None, user)
            else:
                self.gates[user] = rows
        return Need(_both(self._rows_read(node, user), later.rows), later.blamed)

    def trained_operands(self, node: Node) -> list[Node]:
        """From a row that is not computed, their gradient could be NaN where eager code's is 0."""
        if (
            self._cone.calls[node].effect is not Effect.ELEMENTS
            or not example_of(node).requires_grad
        ):
            return []
        others = (each for each in node.all_input_nodes if each not in self._cone.rows)
        return [each for each in others if getattr(example_of(each), "requires_grad", False)]

    def _rows_read(self, node: Node, user: Node) -> Recipe | None:
        call, value = row_calls.call_of(user), example_of(node)
        if call is None or side_of(user) or not isinstance(value, Tensor):
            return None
        mask, test = self._mask_of(node, user, call)
        given = plain_example_of(mask)
        if given is None or given.device != value.device or symbols.counts_in([given, value]):
            return None
        if call.effect is Effect.INDEXES:  # its mask is over the first dimensions
            spare = value.dim() - given.dim()
            fits = given.dtype == torch.bool and given.dim() > 0 and spare >= 0
        else:
            spare, fits = 0, broadcasts_to(given.shape, value.shape)
            fits = fits and (call.effect is Effect.MASKED or user in self._cone.rows)
        if (
            not fits
            or all(map(is_known_one, given.shape))
            or not self._hoisting.is_available(mask, user)
        ):
            return None
        self.ignores_any = True
        if call.name in row_calls.PRODUCTS:
            if given.requires_grad:
                return None
            self.products.append((user, node, mask))
        rows = self._cone.rows[node]
        shape, width = formulas(value.shape), formulas(value.shape[len(rows.lead) :])

        def make(values: Any) -> Tensor:
            is_read = test(values[mask])[(..., *[None] * spare)].expand(values.shape(shape))
            return is_read.reshape(-1, *values.shape(width or [1])).any(1, keepdim=True)

        return Recipe(make, frozenset([mask]))

    def _mask_of(self, node: Node, user: Node, call: row_calls.Call) -> tuple[Any, Any]:
        """The operand by which `user` ignores elements of `node`, and where it reads them."""
        given = [*user.args, *user.kwargs.values()]
        is_compared = call.name in ("eq", "ne") and len(given) == 2 and given[0] is not given[1]
        if is_compared and (classes := self._classes_of(node)) is not None:
            return given[given[0] is node], lambda x: (x.double() >= 0) & (x.double() < classes)
        mask, reads_where_set = row_calls.mask_given_to(user, call, node)
        return mask, (lambda x: x != 0) if reads_where_set else (lambda x: x == 0)

    def _classes_of(self, node: Node) -> int | None:
        """If `node` holds positions in a row of logits, a number above them. 0 is one of them."""
        calls, moving = self._cone.calls, (Effect.RESHAPES, Effect.INDEXES, Effect.CONVERTS)
        while example_of(node) is not None and node in calls and calls[node].effect in moving:
            if getattr(example_of(node), "dtype", None) != torch.int64:
                return None
            node = node.args[0]  # type: ignore[assignment]
        locates = node in calls and calls[node].name in ("argmax", "argmin", "max", "min", "topk")
        source: Any = node.args[0] if locates else None
        if not (locates and calls[node].effect is Effect.REDUCES_DIM):
            return None
        if not (self._cone.rows[source].is_wide and example_of(source).is_floating_point()):
            return None
        classes = symbols.expression(example_of(source).shape[-1])
        return int(classes) if classes.is_Integer else torch.iinfo(torch.int64).max
