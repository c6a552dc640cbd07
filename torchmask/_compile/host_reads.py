"""The calls in a graph of fixed shapes that wait for a GPU all the same, by torch's source."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat import dynamo, symbols
from torchmask._compat.writes import Dispatched
from torchmask._compile.effects import effects_of
from torchmask._compile.notes import Entry, entry_at

_ERRORS = "reads its error codes on the host"
_READS = {
    "_linalg_check_errors": (_ERRORS, "Call the form that ends in _ex, without check_errors."),
    **dict.fromkeys(
        ("_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_lstsq", "linalg_pinv"), (_ERRORS, "")
    ),
    "linalg_matrix_exp": ("reads a norm on the host", ""),
    "_ctc_loss": ("reads its lengths on the host", ""),
    "histc": ("reads its range on the host", "Give it min= and max=."),
    "_grouped_mm": (
        "reads its offsets on the host, but in bfloat16 on a card of capability 9 or 10",
        "",
    ),
}
_MOVE_IT = "Move it out of the compiled function."


def _tensors_of(call: Dispatched) -> list[Tensor]:
    return [each for each in call.arguments.values() if isinstance(each, Tensor)]


def _has_a_kernel_for_groups(operands: list[Tensor]) -> bool:
    a, b = operands[:2]
    is_bfloat16 = a.dtype == b.dtype == torch.bfloat16
    return is_bfloat16 and a.is_cuda and torch.cuda.get_device_capability(a.device)[0] in (9, 10)


def _read_by(call: Dispatched) -> tuple[str, str] | None:
    name, given = call.op.overloadpacket.__name__, call.arguments
    name = "_linalg_check_errors" if given.get("check_errors") else name
    if call.op.namespace != "aten" or name not in _READS:
        return None
    if name == "histc" and given.get("min", 0) != given.get("max", 0):
        return None
    if name == "_grouped_mm" and (
        given.get("offs") is None or _has_a_kernel_for_groups(_tensors_of(call))
    ):
        return None
    return _READS[name]


def reading_calls(nodes: list[Node], on_gpu: bool) -> Iterator[Entry]:
    """On the CPU nothing waits, so those are only the ones that would on a GPU."""
    for node in nodes:
        for call in effects_of(node).calls:
            found = _read_by(call)
            is_padded = symbols.counts_in(_tensors_of(call))  # then a rule takes its place
            if found and not is_padded and _tensors_of(call)[0].is_cuda == on_gpu:
                name = getattr(node.target, "__name__", node.target)
                yield entry_at(node, f"on CUDA, {name} {found[0]}", found[1] or _MOVE_IT)


def _waits_for_a_copy(call: Dispatched, is_data: bool) -> bool:
    """A tensor that is made of constants and counts is made on the GPU instead."""
    given: Any = call.arguments
    if call.op is dynamo.CONVERT:
        source, target = given["self"].device, given.get("device") or given["self"].device
    elif call.op is torch.ops.aten.copy_.default and isinstance(given["src"], Tensor):
        source, target = given["src"].device, given["self"].device
    else:
        return False
    is_transfer = {source.type, target.type} == {"cpu", "cuda"} and not given.get("non_blocking")
    return is_transfer and (source.type == "cuda" or is_data)


def transfers(nodes: list[Node]) -> Iterator[Entry]:
    from_the_cpu: set[Node] = set()  # inputs, and what is made of them there
    for node in nodes:
        is_data = bool(from_the_cpu.intersection(node.all_input_nodes))
        value = dynamo.example_of(node)
        if isinstance(value, Tensor) and value.is_cpu and (is_data or node.op == "placeholder"):
            from_the_cpu.add(node)
        if any(_waits_for_a_copy(each, is_data) for each in effects_of(node).calls):
            yield entry_at(node, "the host waits for this copy between devices", _MOVE_IT)
