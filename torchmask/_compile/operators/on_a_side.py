"""What it takes for an operator to run on a side that is not taken, where its operands may hold
anything at all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from torchmask._compat.graphs import symbols
from torchmask._compat.runtime import trees
from torchmask._compile.ir.calls import is_foreign


@dataclass(frozen=True)
class Harmless:
    """The operator has no effect, and cannot fail once its safe operands are in place."""

    only_if: Callable[[Node], bool] = lambda node: True
    # By the position of an operand that can make it fail, a value that cannot.
    safe_operands: Callable[[Node], dict[int, Any]] = lambda node: {}
    # For a scatter, the dimension that each of its indices runs over.
    written_dims: Callable[[Node], dict[Any, Any]] = lambda node: {}
    # For an operator that is tagged as random.
    draws: Callable[[Node], bool] = lambda node: True


def _has_something_to_pick(node: Node) -> bool:
    """A side may know a count to be 0, and tracing does not always see what fails then."""
    values = trees.tree_leaves([each.meta.get("val") for each in (*node.all_input_nodes, node)])
    are_empty = [symbols.expression(x.numel()) == 0 for x in values if isinstance(x, Tensor)]
    return not are_empty[0] or all(are_empty)


def with_safe(values: dict[int, Any], **more: Any) -> Harmless:
    """For an operator that takes indices, or the like."""
    return Harmless(_has_something_to_pick, lambda node: values, **more)


ALWAYS = Harmless()
UNLESS_EMPTY = Harmless(_has_something_to_pick)
IF_TORCHS_OWN = Harmless(lambda node: not is_foreign(node.target))
