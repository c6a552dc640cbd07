"""In traced graphs, an in-place operator becomes the out-of-place one and a copy.

Inductor can apply a mutating custom operator to the wrong memory: it drops a copy such as
`x[1].clone()`, and then writes at the start of `x`; or it drops a later `x.clone()`, and returns
`x`. It also fails on complex tensors, and on views with symbolic sizes. The copy added here is
optimised away for a temporary, and for an input where `_is_last_write_to_input` allows it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.graphs import aot, inductor
from torchmask._compat.runtime import fake
from torchmask._library import overloads, with_writers
from torchmask._types import COMMON_DTYPES

_CONVERTING = {"dtype", "memory_format"}  # options that no in-place form has


def _through_copy(
    op: Any, writer: Any, opaque: Any, self: Tensor, *others: Any, **options: Any
) -> None:
    from torchmask._compat.graphs import shapes  # it imports sympy, which is slow

    def raise_errors_of_writer() -> None:
        """For a `self` that would grow or that overlaps itself. The call then leaves the graph."""
        opaque(writer, self.new_empty_strided(self.shape, self.stride()), *others, **options)

    if not shapes.is_writable(self):
        raise_errors_of_writer()
    result = op(self, *others, **options)
    if not shapes.broadcasts_to(result.shape, self.shape):
        raise_errors_of_writer()
    self.copy_(result)


def _is_last_write_to_input(node: Node) -> bool:
    """Whether `node` is the one reader of an input and its final value, and nothing returned would
    alias that input. Inductor would put off another read of the old value until after the write.
    """
    from torchmask._compat.graphs import shapes

    self: Any = node.args[0]
    copies = [each for each in node.users if each.target is torch.ops.aten.copy_.default]
    if self.op != "placeholder" or [each.args[:2] for each in copies] != [(self, node)]:
        return False
    readers = set(self.users) - {node, *copies}
    if set(node.kwargs) & _CONVERTING or any(
        not isinstance(each.meta.get("val"), torch.SymInt) for each in readers
    ):
        return False
    result, written = node.meta["val"], self.meta["val"]
    returned = (each.meta.get("val") for each in node.graph.output_node().all_input_nodes)
    operands = (each.meta["val"] for each in node.all_input_nodes)
    return (
        all(x.dtype in COMMON_DTYPES and not x.is_neg() for x in operands if isinstance(x, Tensor))
        and shapes.is_writable(written)
        and not any(isinstance(x, Tensor) and fake.share_storage(x, result) for x in returned)
    )


def _register() -> None:
    forms = []
    for name in ("masked_scatter", "masked_fill", "unpack", "normalize"):
        for (op, writer), in_place in zip(with_writers(name), overloads(f"{name}_"), strict=True):
            rule = partial(_through_copy, op, writer)
            aot.register_decomposition(writer, rule, in_export=True)
            forms.append((op, in_place, writer))
    inductor.offer_in_place_forms(forms, _is_last_write_to_input)


_register()
