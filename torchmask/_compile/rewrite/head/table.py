"""What each call in dynamo's graph does to a tensor's rows. One that is not here mixes them."""

import functools
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional

from torchmask._compile.ir.effects import effects_of
from torchmask._library import ops
from torchmask._ops.row_program import SPACES


class Effect(Enum):
    ELEMENTS = auto()  # works on each element alone
    CONVERTS = auto()  # keeps the values, but for rounding
    RESHAPES = auto()  # keeps the elements, and their order
    INDEXES = auto()
    KEEPS_DIM = auto()  # works along one dimension, and leaves it as long
    REDUCES_DIM = auto()  # works along one dimension, and leaves a few elements of it
    LOSS = auto()  # reduces the classes of each row that has a target
    SWAPS = auto()
    MASKED = auto()  # reads only where its second argument is set


class Call(NamedTuple):
    effect: Effect
    space: str
    name: str  # of the form that does not write
    writes: bool = False


# Where each takes `dim`.
KEEPING_DIM = dict.fromkeys(["softmax", "log_softmax", "cumsum"], 1) | {"normalize": 2}
_PLAIN_REDUCTIONS = "sum mean prod amax amin max min argmax argmin any all var std logsumexp gather"
REDUCING_DIM = {
    **dict.fromkeys(_PLAIN_REDUCTIONS.split(), 1),
    **dict.fromkeys(["topk", "norm", "vector_norm", "take_along_dim"], 2),
}
_BY_NAME = {
    **dict.fromkeys(KEEPING_DIM, Effect.KEEPS_DIM),
    **dict.fromkeys(REDUCING_DIM, Effect.REDUCES_DIM),
    **dict.fromkeys(
        ["float", "double", "half", "bfloat16", "long", "int", "bool", "to", "type_as"],
        Effect.CONVERTS,
    ),
    **dict.fromkeys(["contiguous", "clone", "detach"], Effect.CONVERTS),
    **dict.fromkeys(
        [
            "view",
            "reshape",
            "flatten",
            "unflatten",
            "squeeze",
            "unsqueeze",
            "view_as",
            "reshape_as",
        ],
        Effect.RESHAPES,
    ),
    **dict.fromkeys(["transpose", "swapaxes", "movedim", "permute"], Effect.SWAPS),
    **dict.fromkeys(["cross_entropy", "nll_loss"], Effect.LOSS),
    "getitem": Effect.INDEXES,
    # These have no pointwise tag, or no operator of their own name.
    **dict.fromkeys(
        ["where", "masked_fill", "truediv", "invert", "and_", "or_", "xor", "logsigmoid", "gelu"],
        Effect.ELEMENTS,
    ),
    **dict.fromkeys(
        ["multiply", "divide", "subtract", "negative", "clip", "softplus"], Effect.ELEMENTS
    ),
}
# They can fail on a row's values, or draw random numbers.
_UNSAFE = ("floor_divide", "remainder", "fmod", "rrelu")
# As torch 2.11 traces them.
_COMPARISONS = {f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_MASKED = ("sum", "mean", "amax", "amin", "var", "std", "logsumexp", "whiten")


@functools.cache
def _is_pointwise(name: str) -> bool:
    if not name or name.startswith("__"):  # it would find a method of the namespace itself
        return False
    packet = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"special_{name}", None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name not in _UNSAFE and any(torch.Tag.pointwise in each.tags for each in overloads)


def _spelling(node: Node) -> tuple[str, str] | None:
    if node.op == "call_method":
        return "method", _COMPARISONS.get(str(node.target), str(node.target))
    name = getattr(node.target, "__name__", "")
    names = name, name.removeprefix("special_"), name.removeprefix("linalg_"), name.replace("_", "")
    found = (
        (space, each)
        for space, holder in SPACES.items()
        for each in names
        if node.op == "call_function" and vars(holder).get(each) is node.target
    )
    return next(found, None)


def _name_out_of_place(space: str, name: str) -> str:
    """Empty for a call that is told to write by an argument, such as `out`."""
    if space == "operator":
        return {"iand": "and_", "ior": "or_", "setitem": ""}.get(name, name[1:])
    return name[:-1] if space == "method" and name.endswith("_") else ""


def call_of(node: Node) -> Call | None:
    for name in _MASKED:
        if node.target is getattr(ops, f"masked_{name}").default:
            return Call(Effect.MASKED, "", name)
    spelling = _spelling(node)
    if spelling is None:
        return None
    (space, name), writes = spelling, bool(effects_of(node).written)
    name = _name_out_of_place(space, name) if writes else name
    is_binary = name in ("max", "min") and any(isinstance(x, Node) for x in _after_the_first(node))
    effect = Effect.ELEMENTS if is_binary else _BY_NAME.get(name)
    if effect is None and _is_pointwise(name) and not name.endswith("_"):
        effect = Effect.ELEMENTS
    if effect is None or (writes and effect is not Effect.ELEMENTS):
        return None
    if node.kwargs.get("rounding_mode"):
        return None
    return Call(effect, space, name, writes)


def _after_the_first(node: Node) -> list[Any]:
    return [*node.args[1:], *(x for name, x in node.kwargs.items() if name != "input")]


def reads_only_the_shape(node: Node) -> bool:
    if node.op == "call_method":
        return node.target in ("size", "dim", "numel")
    is_size = node.target is torch.ops.aten.sym_size.int
    return is_size or (node.target is getattr and node.args[1:] == ("shape",))


def shown(node: Node) -> str:
    """For a message."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return f"`{name}`"


LOSS_ARGUMENTS = {
    functional.cross_entropy: ("label_smoothing",),
    functional.nll_loss: (),
}
