"""What a node of the joint graph remembers of the call in dynamo's graph that it came from."""

from typing import Any

import torch
from torch.fx import Node


def set_tag(node: Node, name: str, value: Any) -> None:
    """Marks a node of dynamo's graph, and with it all that it becomes in the joint graph."""
    node.meta["custom"] = {**node.meta.get("custom", {}), name: value}


def tag_of(node: Node, name: str) -> Any:
    return node.meta.get("custom", {}).get(name)


def _name_of(target: Any) -> str:
    return str(getattr(target, "__name__", target)).split(".")[0]


def called_name_of(node: Node) -> str:
    """The name of the function or module that the user called, of which `node` is a part."""
    return _name_of((node.meta.get("source_fn_stack") or [("", "")])[-1][1])


def function_name_of(node: Node) -> str:
    """The name of what a node of dynamo's graph calls."""
    is_a_namesake = (getattr(node.target, "__module__", None) or "").startswith("torch.masked")
    return "masked." * is_a_namesake + _name_of(node.target)


def running_tag(name: str) -> Any:
    """Of the node of dynamo's graph that AOT autograd is tracing."""
    return torch.fx.traceback.get_current_meta().get("custom", {}).get(name)


def running_formula() -> str | None:
    """The name of the autograd node whose backward is being traced, such as MmBackward."""
    formula = torch._C._current_autograd_node()
    return formula.name().rstrip("0123456789") if formula else None


def operator_of(node: Node) -> Any:
    """The operator whose decomposition `node` is a part of, or else its own."""
    return node.meta.get("original_aten", node.target)


def operator_name_of(node: Node) -> str:
    return str(getattr(operator_of(node), "__name__", "")).split(".")[0]
