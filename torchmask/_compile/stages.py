"""The backend: a few rewrites on dynamo's graph for every compiler, and then, for inductor and
aot_eager, the fixed-shape pass."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule

from torchmask._compat import dynamo, frames, joint, symbols
from torchmask._compile import hazards
from torchmask._compile.attempt import Attempt
from torchmask._compile.fixed.context import Options
from torchmask._compile.fixed.walk import pad
from torchmask._compile.head import rewrite_heads
from torchmask._compile.notes import Entry, entry_at
from torchmask._compile.rewrite import rewrite


def compile_graph(
    backend: Any, module: GraphModule, inputs: list[Any], mode: str | None, options: Any
) -> Callable[..., Any]:
    attempt: Attempt | None = frames.current_steering()
    compiler = dynamo.resolve_backend(backend.then, mode, options)
    # The body of a checkpoint is a graph of its own.
    parts = [each for each in module.modules() if isinstance(each, GraphModule)]
    hazards.keep_masks_for_backward([node for part in parts for node in part.graph.nodes])
    pads = attempt is not None and backend.pads
    has_capacity = backend.capacity is not None
    rewritten = []
    for part in parts:
        # The head has no double backward, and without a capacity it counts on the host.
        skips_rows = backend.pads and (has_capacity or not backend.static)
        changed = rewrite_heads(part, backend.capacity) if skips_rows else []
        changed += rewrite(part, pads, keeps_selections=has_capacity)
        rewritten += [entry_at(node, reason) for node, reason in changed]
    if attempt is None:  # called by hand, on a graph from elsewhere
        return compiler(module, inputs)

    attempt.graphs += 1
    attempt.rewritten += rewritten
    nodes = [node for part in parts for node in part.graph.nodes]
    shape_env = attempt.frame.shape_env
    if attempt.static and pads:
        hazards.assume_no_squeezed_count_is_one(nodes)
    else:
        attempt.give_up(hazards.squeezes(nodes))
    attempt.give_up(hazards.writes_to_expanded(nodes))
    if not pads:
        if attempt.static or attempt.explains:
            attempt.give_up(_without_the_pass(backend, nodes))
        attempt.give_up(hazards.unproved_equalities(nodes, shape_env))
    elif any(hazards.masks_in(node) for node in nodes) or symbols.has_counts(shape_env):
        attempt.give_up(hazards.leaving_the_graph(module, nodes))
        hazards.keep_checks(nodes, shape_env)
        for part in parts:
            part.recompile()
        compiler = _with_the_pass(backend, attempt, compiler)
    with attempt.capturing():
        return compiler(module, inputs)


def _without_the_pass(backend: Any, nodes: list[Any]) -> list[tuple[Entry, list[Any]]]:
    reason = "this backend does not get the fixed-shape pass"
    sources = [node for node in nodes if hazards.counts_of(node)]
    first = {min(hazards.counts_of(node), key=str): node for node in reversed(sources)}
    return [
        (entry_at(node, reason, 'Use backend="inductor" or "aot_eager".'), [])
        for node in reversed(first.values())
    ]


def _with_the_pass(backend: Any, attempt: Attempt, inductor: Any) -> Callable[..., Any]:
    options = Options(
        static=backend.static,
        capacity=backend.capacity,
        promised=symbols.assumptions(attempt.frame.shape_env),
        generates_code=backend.then == "inductor",
    )

    def transform(graph: Graph) -> None:
        attempt.rewritten += pad(graph, options, attempt.give_up)
        hazards.keep_copies_of_inputs(graph)

    if backend.then == "aot_eager" or attempt.explains:
        return joint.with_aot_eager(transform)
    key = backend.static, backend.capacity, bool(attempt.captured), list(map(str, options.promised))
    return joint.with_inductor(inductor, transform, key)
