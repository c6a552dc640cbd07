"""The backend: takes dynamo's graph through the stages that docs/compiler.md describes."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from torchmask._compat import aot, dynamo, joint, modes, symbols
from torchmask._compat.faults import own_code, passing_on
from torchmask._compile import hazards, host_reads, recompute, serving
from torchmask._compile.branches.gating import Sides, mark_copies_that_go_stale
from torchmask._compile.branches.stored_numbers import marking_numbers
from torchmask._compile.fixed.context import Options
from torchmask._compile.fixed.pad import pad
from torchmask._compile.gradients import gate_gradients, tie_gradients
from torchmask._compile.graph import counts_of, is_foreign, masks_in, side_of, site_of
from torchmask._compile.head import Heads
from torchmask._compile.host_tensors import move_to_the_gpu
from torchmask._compile.implicit_checks import add_implicit_checks
from torchmask._compile.notes import USE_WHERE, Entry, Failure, Refusal, entry_at
from torchmask._compile.overlap import WrittenInputs
from torchmask._compile.returned_views import copy_views_at_a_count, copy_views_of_inputs
from torchmask._compile.rewrite import rewrite
from torchmask._compile.trace import Trace
from torchmask._library import source_digest

Compiler = Callable[..., Any]


def _graphs_in(module: GraphModule) -> list[GraphModule]:
    """The body of a checkpoint is a graph of its own."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def _nodes_in(module: GraphModule) -> list[Node]:
    return [node for each in _graphs_in(module) for node in each.graph.nodes]


@own_code()
def compile_graph(
    trace: Trace, module: GraphModule, inputs: list[Any], compiler: Compiler
) -> Callable[..., Any]:
    numbers = trace.branches.stored_numbers.places_in(module.graph) if trace.branches else []
    compiled = _through_the_stages(trace, module, inputs, compiler)
    if numbers and not trace.backend.exports:
        compiled = marking_numbers(compiled, numbers)
    is_all_padded = trace.backend.pads and not trace.is_frame_refused
    if is_all_padded or not any(map(serving.uses_a_mask, _nodes_in(module))):
        return compiled
    serving.serve_running_function()
    return serving.with_backward_served(compiled)


def _through_the_stages(
    trace: Trace, module: GraphModule, inputs: list[Any], compiler: Compiler
) -> Callable[..., Any]:
    backend, shape_env = trace.backend, trace.frame.shape_env
    trace.has_reached_backend = True
    trace.retry_without(trace.visible_to_python)
    trace.unchecked += _unchecked_in(_nodes_in(module))
    _screen_host_reads(trace, _nodes_in(module))
    # Both arise only in a refused frame, whose selections fullgraph=True may have captured.
    if trace.visible_to_python or not trace.may_rewrite:
        return passing_on(compiler, module, inputs)

    nodes = _nodes_in(module)
    has_branches = _screen_branches(trace, module)
    has_masks = has_branches or any(map(masks_in, nodes)) or symbols.has_counts(shape_env)
    recompute.save_masks(nodes)
    recompute.save_across_selections(nodes)
    if trace.captured and not backend.static:
        trace.retry_without(hazards.gradients_under_a_caller_without(nodes))
    if trace.captured and trace.frame.graph_break():
        trace.retry_without(hazards.gradients_between_results(module))
    trace.is_rewriting = True  # it stays so if that fails
    _rewrite_early(trace, module)
    trace.is_rewriting = False
    if backend.exports:
        copy_views_of_inputs(module.graph)
        module.recompile()
    if not (has_masks or trace.fixed):
        return passing_on(compiler, module, inputs)

    written_inputs = WrittenInputs(module)
    if not backend.static:
        trace.retry_without(written_inputs.failures(list(trace.captured)))
    nodes = _nodes_in(module)
    failures = _hazards_in(trace, nodes)
    trace.retry_without(failures)
    if backend.pads and not failures:
        if backend.static:
            copy_views_at_a_count(module.graph)
        trace.retry_without(hazards.counts_that_leave(module, nodes))
        add_implicit_checks(nodes, shape_env, _user_checks(trace))
        tie_gradients(nodes)
        compiler = _with_the_pass(trace, module, nodes, compiler)
    for each in _graphs_in(module):
        if backend.pads:
            modes.replace_inference_mode(each.graph)
        each.recompile()
    with trace.capturing(), _keeping_impure_calls_apart(nodes):
        compiled = passing_on(compiler, module, inputs)
    if backend.exports:  # the program checks its inputs itself
        return compiled
    return written_inputs.guarding(compiled, backend.static, has_branches)


def _unchecked_in(nodes: list[Node]) -> list[Entry]:
    reason = "{} is another library's operator, and torchmask cannot see whether it syncs"
    return [entry_at(x, reason.format(x.target)) for x in nodes if is_foreign(x.target)]


def _screen_host_reads(trace: Trace, nodes: list[Node]) -> None:
    """A transfer is what the code asks for in so many words, so it is only reported."""
    reads = list(host_reads.reading_calls(nodes, on_gpu=True))
    if trace.backend.static and not (trace.backend.explains or trace.backend.exports):
        trace.retry_without(Failure(each, []) for each in reads)
    trace.waits += [*reads, *host_reads.transfers(nodes)]
    trace.waits_elsewhere += host_reads.reading_calls(nodes, on_gpu=False)


def _screen_branches(trace: Trace, module: GraphModule) -> bool:
    """Returns whether the graph has any."""
    if trace.branches is None:
        return False
    if trace.branches.paths.open:  # only `explain` gets this far
        trace.fail_at_graph_break([each.sides[0].taken for each in trace.branches.paths.open])
    if any(map(side_of, module.graph.output_node().all_input_nodes)):
        raise Refusal("a value gets out of one side of a branch in an unknown way", USE_WHERE)
    trace.branches.screening.screen_aliases(module.graph)
    mark_copies_that_go_stale(_nodes_in(module))
    return bool(trace.branches.paths.merged)


def _rewrite_early(trace: Trace, module: GraphModule) -> None:
    backend = trace.backend
    heads = Heads(backend.static, backend.capacity, backend.head_capacity)
    for each in _graphs_in(module):
        if backend.pads:  # the other backends keep double backward, which a head has not
            heads.rewrite(each)
        changed = rewrite(each, backend.pads, keeps_selections=backend.capacity is not None)
        trace.fixed += [entry_at(node, reason) for node, reason in changed]
    trace.fixed += heads.rewritten
    trace.hints += heads.hints
    trace.waits += heads.host_reads


def _hazards_in(trace: Trace, nodes: list[Node]) -> list[Failure]:
    backend = trace.backend
    found = list(hazards.writes_to_expanded_selections(nodes))
    found += hazards.copies_that_could_be_views(nodes)
    if not (backend.static and backend.pads):  # otherwise an implicit check covers it
        found += hazards.squeezed_selections(nodes)
    if backend.pads:
        return [*found, *hazards.writes_in_backward(nodes)]
    if backend.static or backend.explains:
        found += hazards.unpadded_selections(nodes)
    return [*found, *hazards.unproved_equalities(nodes, trace.frame.shape_env)]


def _may_be_impure(node: Node) -> bool:
    """Another library's operator, or a function that dynamo did not look into."""
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    is_opaque = inspect.isfunction(node.target) and package not in ("torch", "torchmask")
    return is_opaque or is_foreign(node.target)


def _keeping_impure_calls_apart(nodes: list[Node]) -> Any:
    """Two equal calls may differ, as those of a sampler do."""
    is_repeated = sum(map(_may_be_impure, nodes)) > 1
    return aot.without_merging_equal_calls() if is_repeated else contextlib.nullcontext()


def _user_checks(trace: Trace) -> list[tuple[Any, str]]:
    """Those on counts, each with its message."""
    checks = trace.branches.paths.checks if trace.branches else []
    return [(fact, message) for _, fact, message in checks if fact is not None]


def _name_of_a_leaf(node: Node) -> str | None:
    value = dynamo.example_of(node)
    is_trained = getattr(value, "requires_grad", False) and value.is_leaf
    return dynamo.name_of_input(node) if is_trained else None


def _with_the_pass(
    trace: Trace, module: GraphModule, nodes: list[Node], inductor: Compiler
) -> Compiler:
    backend, had_selections = trace.backend, symbols.has_counts(trace.frame.shape_env)
    options = Options(
        static=backend.static,
        capacity=backend.capacity,
        assumed_by_dynamo=[*symbols.assumptions(trace.frame.shape_env), *trace.guesses],
        generates_code=backend.then == "inductor",
        exports=backend.exports,
        messages=_user_checks(trace),
        sites={
            x: site_of(node) for node in reversed(nodes) for x in sorted(counts_of(node), key=str)
        },
        guesses=trace.guesses,
    )
    inputs = module.graph.find_nodes(op="placeholder") if backend.explains else []
    leaves = list(map(_name_of_a_leaf, inputs))

    def fix_shapes(graph: Graph) -> None:
        graph.eliminate_dead_code()
        move_to_the_gpu(graph)
        if sides := Sides(graph):
            sides.assign()
        trace.fixed += pad(graph, options, sides, trace.retry_without)
        if sides:
            trace.retry_without(sides.failures())
            trace.fixed += sides.draws()
            sides.gate_operands(options.exports)
        of_sides = gate_gradients(graph, sides, by_results=had_selections or bool(sides))
        if backend.explains:
            trace.decisions.zero_gradients |= dict.fromkeys(
                filter(None, (leaves[x] for x in of_sides))
            )
        if sides:
            sides.remove_marks()
        recompute.note_saved_readers(graph)

    if backend.then == "aot_eager" or backend.explains:
        return joint.with_aot_eager(fix_shapes, recompute.copy_inputs_that_may_change)
    # A cached graph skips the pass, so the key has all that the pass reads besides the graph.
    key = (
        options,
        had_selections,
        list(filter(None, map(site_of, nodes))),
        list(map(side_of, nodes)),
        trace.is_frame_refused,
        source_digest(),
    )
    return joint.with_inductor(inductor, fix_shapes, recompute.copy_inputs_that_may_change, key)
