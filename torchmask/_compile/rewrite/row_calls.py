"""What each call in dynamo's graph does to a tensor's rows. One that is not here mixes them."""

import functools
import operator
import re
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs import symbols
from torchmask._compat.graphs.shapes import statically_known_true
from torchmask._compile.ir import effects
from torchmask._compile.ir.calls import arguments_of, function_name, plain_example_of
from torchmask._compile.ir.effects import effects_of
from torchmask._compile.ir.tags import side_of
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
    CUTS_DIM = auto()  # takes parts of one dimension, or repeats them
    JOINS = auto()
    EXPANDS = auto()
    NORMALIZES = auto()  # its last dimensions
    DROPS = auto()  # elements at random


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
CUTTING_DIM = {
    **dict.fromkeys(["unbind", "select", "narrow", "index_select"], 1),
    **dict.fromkeys(["chunk", "split", "repeat_interleave"], 2),
}
NORM_ARGUMENTS = "input", "normalized_shape", "weight", "bias", "eps", "cudnn_enable"
OUT_OF_RANGE = "a target or an index is out of range for the classes"
_BY_NAME = {
    **dict.fromkeys(CUTTING_DIM, Effect.CUTS_DIM),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack"], Effect.JOINS),
    **dict.fromkeys(["expand", "expand_as", "broadcast_to"], Effect.EXPANDS),
    **dict.fromkeys(["layer_norm", "rms_norm"], Effect.NORMALIZES),
    "dropout": Effect.DROPS,
    **dict.fromkeys(KEEPING_DIM, Effect.KEEPS_DIM),
    **dict.fromkeys(REDUCING_DIM, Effect.REDUCES_DIM),
    **dict.fromkeys(
        ["float", "double", "half", "bfloat16", "long", "int", "bool", "to", "type_as"],
        Effect.CONVERTS,
    ),
    **dict.fromkeys(["contiguous", "clone", "detach", "type"], Effect.CONVERTS),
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
    **dict.fromkeys(["transpose", "swapaxes", "movedim", "permute", "t"], Effect.SWAPS),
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
PRODUCTS, _CONJUNCTIONS = ("mul", "multiply"), ("and_", "logical_and", "bitwise_and")
_LIKE_THE_SECOND = ("expand_as", "view_as", "reshape_as", "type_as", "to")
_LIKE_THE_FIRST = {
    name for kind in ("zeros", "ones", "full", "empty") for name in (f"new_{kind}", f"{kind}_like")
}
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
    if spelling is None or not node.args:
        return None
    (space, name), writes = spelling, bool(effects_of(node).written)
    name = _name_out_of_place(space, name) if writes else name
    is_binary = name in ("max", "min") and any(isinstance(x, Node) for x in _after_the_first(node))
    effect = Effect.ELEMENTS if is_binary else _BY_NAME.get(name)
    if name == "kl_div" and node.kwargs.get("reduction") == "none":
        effect = Effect.ELEMENTS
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


def values_read_by(node: Node) -> list[Node]:
    """Its operands, but for those of which it takes only the shape, dtype or device."""
    name, given = function_name(node), [*node.args, *node.kwargs.values()]
    if reads_only_the_shape(node) or name in _LIKE_THE_FIRST:
        return [
            x
            for x in node.all_input_nodes
            if not isinstance(example_of(x), Tensor) or x in given[1:]
        ]
    if name in _LIKE_THE_SECOND:
        return [
            x
            for x in node.all_input_nodes
            if not isinstance(example_of(x), Tensor) or x is given[0]
        ]
    return node.all_input_nodes


def mask_given_to(node: Node, call: Call, operand: Node) -> tuple[Any, bool]:
    """The argument by which a call ignores elements of `operand`, if it has one, and whether it
    reads them where that is set. A factor is such a mask."""
    given = [*node.args, *node.kwargs.values()]
    if sum(each is operand for each in given) != 1:
        return None, True
    if call.name == "where" and not node.kwargs and len(given) == 3:
        if call.space == "method":
            given[:2] = given[1], given[0]
        return None if given[0] is operand else given[0], given[1] is operand
    if call.name == "masked_fill":
        found = arguments_of(node, "input", "mask", "value") or [None] * 2
        return found[1] if found[0] is operand else None, False
    if call.effect in (Effect.INDEXES, Effect.MASKED):
        return given[1] if given[0] is operand and len(given) > 1 else None, True
    is_a_factor = len(given) == 2 and call.name in (*PRODUCTS, *_CONJUNCTIONS)
    return given[given[0] is operand] if is_a_factor else None, True


def positions_given_to(node: Node) -> Any:
    """The index of `gather`, or the target of a loss that has a result for each row."""
    if node.target in LOSS_ARGUMENTS:
        loss = loss_of(node)
        return loss.target if loss and loss.reduction == "none" else None
    return (arguments_of(node, "input", "dim", "index") or [None])[-1]


def only_rows(x: Tensor, is_read: Tensor) -> Tensor:
    """Marks an operand of which a rewritten call reads only some rows."""
    return x


def why_all_rows(reader: Node) -> str:
    if reader.op == "output":
        return "values for all rows leave the compiled graph"
    return f"{shown(reader)} needs all rows"


def shown(node: Node) -> str:
    """For a message."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return f"`{name}`"


LOSS_ARGUMENTS = {
    functional.cross_entropy: ("label_smoothing",),
    functional.nll_loss: (),
}


class Layer(NamedTuple):
    input: Node
    weight: Node
    bias: Node | None
    is_transposed: bool  # the weight is [H, classes]


class Loss(NamedTuple):
    target: Node
    weight: Node | None
    reduction: str
    options: dict[str, Any]


def same(a: Any, b: Any) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in pairs)


def product_of(node: Node) -> tuple[Any, Any, Any, bool] | None:
    if node.target is functional.linear:
        given = arguments_of(node, "input", "weight", "bias")
        return given and (*given, False)  # type: ignore[return-value]
    if node.kwargs:
        return None
    if node.target is torch.addmm:
        return node.args[1], node.args[2], node.args[0], True
    if node.target is operator.matmul or function_name(node) in ("matmul", "mm"):
        return node.args[0], node.args[1], None, True
    if node.target is torch.einsum and len(node.args) == 3:
        equation = str(node.args[0]).replace(" ", "")
        found = re.fullmatch(r"(\.\.\.|\w+)(\w),(?:(\w)\2|\2(\w))->\1(?:\3|\4)", equation)
        letters = found and f"{found[1].strip('.')}{found[2]}{found[3] or found[4]}"
        if found and letters and len(set(letters)) == len(letters):
            return node.args[1], node.args[2], None, found[4] is not None
    return None


def layer_of(node: Node) -> Layer | None:
    operands = product_of(node)
    if operands is None or side_of(node) or effects.hides_its_gradient(node):
        return None
    layer = Layer(*operands)
    values = [plain_example_of(each) for each in (node, *layer[:3]) if each is not None]
    if any(each is None for each in values) or symbols.counts_in(values):
        return None
    product, input, weight, *bias = values
    fits = product.is_floating_point() and input.dim() > 1 and weight.dim() == 2
    fits = fits and same(input.shape[-1:], [weight.shape[not layer.is_transposed]])
    return layer if fits and all(same(x.shape, product.shape[-1:]) for x in bias) else None


def loss_of(node: Node) -> Loss | None:
    parameters = LOSS_ARGUMENTS.get(node.target)  # type: ignore[arg-type]
    names = "input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction"
    given = None if parameters is None else arguments_of(node, *names, *parameters)
    if given is None or (given[3], given[5]) != (None, None):
        return None
    options = dict(zip(parameters or (), given[7:], strict=True)) | {"ignore_index": given[4]}
    options = {name: each for name, each in options.items() if each is not None}
    target, weight = given[1:3]
    if any(isinstance(each, Node) for each in options.values()) or plain_example_of(target) is None:
        return None
    if plain_example_of(target).dtype != torch.int64 or (
        weight and plain_example_of(weight) is None
    ):
        return None
    return Loss(target, weight, given[6] or "mean", {"ignore_index": -100} | options)


def dim_argument(node: Node, call: Call) -> tuple[int | str, Any]:
    """Where a call has `dim`, and its value."""
    position = (KEEPING_DIM | REDUCING_DIM | CUTTING_DIM)[call.name]
    if len(node.args) > position:
        return position, node.args[position]
    name = "axis" if "axis" in node.kwargs else "dim"
    return name, node.kwargs.get(name, -1 if call.name == "topk" else None)


def redirect_readers(write: Node) -> None:
    """Dynamo goes on using the name of the written tensor. That of the result is as good."""
    written: Any = write.args[0]
    for user in [each for each in written.users if each > write]:
        user.replace_input_with(written, write)
