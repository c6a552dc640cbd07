"""The rules, a file for each class of operator. docs/compiler.md says how to add one."""

from typing import Any

import torch
from torch.fx import Node

from torchmask._compat import joint, symbols
from torchmask._compile.branches.ops import ENTER, RESIZE, TIE
from torchmask._compile.fixed.context import RULES, Context, Options, Result, Rule, is_dynamic
from torchmask._compile.fixed.layout import Padded
from torchmask._compile.fixed.rules import (  # noqa: F401  (they fill the table)
    attention,
    branches,
    contractions,
    counting,
    indexing,
    pointwise,
    reductions,
    sorting,
    sources,
    views,
)
from torchmask._compile.graph import side_of

_SOURCES = {
    "nonzero",
    "masked_select",
    "_local_scalar_dense",
    "bincount",
    "repeat_interleave",
    "_pack_dynamic",
    "_mask_indices_dynamic",
}
_INDEXING = {"index", "index_put", "_unsafe_index", "_unsafe_index_put"}
_TAKE_NO_SLOTS = [RULES[each] for each in (torch.ops.aten.cat, ENTER, RESIZE, TIE)]


def _name(op: Any) -> str:
    return getattr(op, "__name__", "").split(".")[0] if hasattr(op, "tags") else ""


def is_source(node: Node) -> bool:
    """Whether `node` needs the host. It goes by the operator, since its count may not show."""
    name = _name(node.target)
    if name in _INDEXING:
        indices: Any = node.args[1]
        return any(
            each is not None and each.meta["val"].dtype in (torch.bool, torch.uint8)
            for each in indices
        )
    if name == "repeat_interleave":
        return node.kwargs.get("output_size") is None
    if node.target is joint.ITEM:  # dynamo also passes Python floats in as tensors
        return "unbacked_bindings" in node.meta or is_dynamic(node.meta.get("val"))
    return name in _SOURCES or (
        torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()) and "unique" in name
    )


def checks_for_itself(node: Node) -> bool:
    """On one side of a branch these need their rules, whose checks can be turned off."""
    names = (
        "masked_scatter",
        "masked_scatter_backward",
        "_pack",
        "unpack",
        "repeat_interleave",
        "histc",
    )
    return bool(side_of(node)) and _name(node.target) in names


def describe(source: Node, options: Options) -> str:
    if "put" in _name(source.target):
        return "an assignment by mask becomes where"
    if source.target is joint.ITEM:
        return "a number stays on the device"
    return "a selection is padded" if options.capacity is None else "a selection is packed"


def _on_whole_tensors(cx: Context, *args: Any, **options: Any) -> Result:
    """For any operator, where only a stride had a count in it."""
    result = cx.on_data(*args, **options)
    if isinstance(result, (list, tuple)):
        return [None if each is None else Padded.whole(each) for each in result]
    return None if result is None else Padded.whole(result)


def _has_only_whole_tensors(cx: Context) -> bool:
    results = [each for each in joint.leaves(cx.result) if isinstance(each, torch.Tensor)]
    is_padded = any(any(each.layouts) for each in cx.operands)
    makes_a_selection = is_source(cx.node) or any(is_dynamic(x) for y in results for x in y.shape)
    return hasattr(cx.op, "tags") and not (is_padded or makes_a_selection)


def rule_for(cx: Context) -> Rule:
    op, packet = cx.op, getattr(cx.op, "overloadpacket", None)
    found = RULES.get(op) or RULES.get(packet) or RULES.get(str(packet))
    if found is None and torch.Tag.pointwise in getattr(op, "tags", ()):
        found = pointwise.pointwise
    # The rules read slot 0 in place of one that does not exist.
    has_no_slots = any(symbols.expression(each.data.numel()) == 0 for each in cx.operands)
    if found and (found in _TAKE_NO_SLOTS or not has_no_slots):
        return found
    if not _has_only_whole_tensors(cx):
        cx.refuse(f"has no rule for {'an empty tensor' if found else 'a selection'}")
    return _on_whole_tensors
