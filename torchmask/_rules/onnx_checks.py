"""Keeps torchmask's asserts in ONNX, which has none.

A Gather whose index is out of range is an error there, and onnxruntime names the node. Each check
becomes one, and every result passes through them all, so that no optimizer can drop them.
"""

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torchmask._compat.frontends import onnx
from torchmask._compat.runtime import dispatch

if TYPE_CHECKING:
    from torch.export import ExportedProgram

aten = torch.ops.aten
_LONGEST_NAME = 200


def _call(graph: Graph, op: Any, *args: Any, name: str | None = None, **options: Any) -> Node:
    node = graph.create_node("call_function", op, args, options, name=name)
    node.meta["val"] = op(*map_arg(args, lambda each: each.meta["val"]), **options)
    onnx.place_outside_modules(node)
    return node


def _zero_unless_failed(graph: Graph, checks: list[Node]) -> Node:
    """Each check waits for the one before, so the first that fails is the one that is named."""
    zero = None
    for each in checks:
        holds, message = each.args
        fails = _call(graph, aten.logical_not.default, _call(graph, aten.view.default, holds, [1]))
        index = _call(graph, dispatch.CONVERT, fails, dtype=torch.int64)
        table = zero or _call(graph, aten.zeros_like.default, index)
        name = "_".join(re.findall("[A-Za-z0-9]+", str(message)))[:_LONGEST_NAME]
        zero = _call(graph, aten.index_select.default, table, 0, index, name=name)
    assert zero is not None
    return zero


def _tie_results(graph: Graph) -> dict[str, str]:
    """Returns the new names of the inputs that are results. The other results keep theirs."""
    asserts = graph.find_nodes(op="call_function", target=dispatch.ASSERT)
    checks = [each for each in asserts if dispatch.is_our_check(each.args[1])]
    output, renamed = graph.output_node(), {}
    results = [x for x in output.all_input_nodes if isinstance(x.meta.get("val"), Tensor)]
    with graph.inserting_before(output):
        zero = _zero_unless_failed(graph, checks) if checks else None
        for result in results if zero else ():
            stacked = _call(graph, aten.unsqueeze.default, result, 0)
            picked = _call(graph, aten.index_select.default, stacked, 0, zero)
            tied = _call(graph, aten.squeeze.dim, picked, 0)
            output.replace_input_with(result, tied)
            if result.op == "placeholder":
                renamed[result.name] = tied.name
            else:
                result.name, tied.name = tied.name, result.name
    return renamed


def _keep_checks(program: "ExportedProgram") -> None:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            renamed = _tie_results(module.graph)
            module.recompile()
            for spec in program.graph_signature.output_specs:
                if module is program.graph_module and spec.arg.name in renamed:
                    spec.arg = type(spec.arg)(renamed[spec.arg.name])


onnx.edit_decomposed_programs(_keep_checks)
