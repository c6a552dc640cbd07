"""What the kernels check of their data, as asserts in a graph, for runtimes that would lose that.

Each function takes an operator's arguments by name.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmask._compat.runtime import dispatch
from torchmask._ops.head import options_in


def _check(holds: Tensor, message: str) -> None:
    dispatch.assert_on_device(holds.all(), f"torchmask: {message}")


def _counts(mask: Tensor, batch_dims: int = 0) -> Tensor:
    if mask.dtype == torch.uint8:
        _check(mask <= 1, "a uint8 mask holds a value above 1")
    return mask.long().unsqueeze(-1).flatten(batch_dims).sum(-1)


def _check_rows(name: str, given: dict[str, Any], size: Any, of: str) -> None:
    counts, mode = _counts(given["mask"], given.get("batch_dims", 0)), given.get("check", "at_most")
    if size is not None and mode == "exact":
        _check(counts == size, f"{name}: the mask selects more or fewer positions than {of}")
    elif size is not None and mode == "at_most":
        _check(counts <= size, f"{name}: the mask selects more positions than {of}")


def _of_pack(given: dict[str, Any]) -> None:
    if "index" not in given:  # otherwise an earlier call has made the check
        _check_rows("pack", given, given.get("size"), "size")


def _of_mask_indices(given: dict[str, Any]) -> None:
    _check_rows("mask_indices", given, given.get("size"), "size")


def _of_unpack(given: dict[str, Any]) -> None:
    rows = given["rows"].shape[given.get("batch_dims", 0)]
    _check_rows("unpack", given, rows, "there are rows")


def _of_masked_scatter(given: dict[str, Any]) -> None:
    count = _counts(torch.broadcast_tensors(given["self"], given["mask"])[1])
    _check(
        count <= given["source"].numel(), "masked_scatter: the mask selects more than source has"
    )


def _of_normalize(given: dict[str, Any]) -> None:
    if isinstance(std := given["std"], Tensor):
        _check(std != 0, "normalize: std has a zero")


def _of_head(given: dict[str, Any]) -> None:
    target, size = given["target"], options_in(list(given.values())[9:])[1]
    kept = target != given["ignore_index"]
    is_a_class = (target >= 0) & (target < given["weight"].shape[0])
    _check(is_a_class | ~kept, "linear_cross_entropy: a target is out of bounds")
    if size is not None:
        _check(_counts(kept) <= size, "linear_cross_entropy: more rows have a target than size")


CONDITIONS: dict[str, Callable[[dict[str, Any]], None]] = {
    **dict.fromkeys(("pack", "_pack", "_pack_indexed"), _of_pack),
    **dict.fromkeys(("mask_indices", "_mask_indices"), _of_mask_indices),
    "unpack": _of_unpack,
    "masked_scatter": _of_masked_scatter,
    "normalize": _of_normalize,
    "_linear_cross_entropy": _of_head,
}


def assert_conditions(op: Any, args: Any, options: dict[str, Any]) -> None:
    if found := CONDITIONS.get(op.overloadpacket.__name__):
        found(dispatch.named_arguments(op, args, options))
