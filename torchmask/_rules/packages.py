"""Under torch 2.11, an AOTInductor package prints the error of an operator that it calls, and runs
on without the result. So there each check becomes an assert, and the operator cannot fail."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmask._compat.graphs import aot
from torchmask._library import ops, overloads
from torchmask._rules.conditions import assert_conditions


def _unchecked(op: Any, opaque: Any, *args: Any, **options: Any) -> Any:
    if op is ops._pack_indexed.next:
        return NotImplemented
    return opaque(op, *args, **options | {"check": "none"})


def _masked_scatter(op: Any, opaque: Any, self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    self, mask = torch.broadcast_tensors(self, mask.bool())
    return opaque(ops.unpack.default, self, mask, source.flatten(), check="none")


def _head(op: Any, opaque: Any, *args: Any, **options: Any) -> Any:
    raise RuntimeError(
        "linear_cross_entropy needs torch 2.12 in an AOTInductor package, which would otherwise "
        "run on past a failed check"
    )


def _with_asserts(rule: Any, op: Any, opaque: Any, *args: Any, **options: Any) -> Any:
    if not aot.is_making_a_package_that_drops_errors():
        return NotImplemented
    assert_conditions(op, args, options)
    return rule(op, opaque, *args, **options)


def harmless_std(op: Any, image: Tensor, mean: Any, std: Any) -> Any:
    """For the rule that `normalize` has in every package."""
    if not (aot.is_making_a_package_that_drops_errors() and isinstance(std, Tensor)):
        return std
    assert_conditions(op, (image, mean, std), {})
    return torch.where(std == 0, 1, std)


def _register() -> None:
    counting = ("_pack", "_pack_indexed", "_mask_indices", "unpack")
    rules = {op: _unchecked for name in counting for op in overloads(name)}
    rules |= {ops.pack.batched: _unchecked, ops.mask_indices.batched: _unchecked}
    rules |= {ops.masked_scatter.default: _masked_scatter}
    rules |= dict.fromkeys(overloads("_linear_cross_entropy"), _head)
    for op, rule in rules.items():
        aot.register_decomposition(op, partial(_with_asserts, rule, op))


_register()
