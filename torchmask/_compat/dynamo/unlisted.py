"""The fields of dynamo's interpreter that torchmask neither saves nor knows to be harmless.

A side of a branch that changes one is refused. So a field that a later torch adds can cause a
refusal, but cannot carry one side's state into the other.
"""

import random
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from torch._dynamo.variables import VariableTracker
from torch._guards import Source

from torchmask._compat.dynamo.activation import REGISTERS
from torchmask._compat.dynamo.cursors import Counted
from torchmask._compat.dynamo.variables import is_a

_OF_A_TRANSLATOR = {
    *REGISTERS,
    # For messages and names.
    *("current_instruction", "lineno", "latest_bytecode_queue", "num_calls", "nn_module_stack"),
    *("_pycode_last_varname", "_pycode_varname_counter"),
    *("_parent_frame_summary", "_parent_frame_summary_inst"),
    # For graph breaks, which end a trace with an open branch.
    *("current_instruction_push", "current_speculation", "error_on_graph_break", "start_point"),
    *("has_no_inlined_calls", "is_child_tracer_active", "inconsistent_side_effects"),
    # Shared by the whole trace. interpreter.py and activation.py put back what has to be.
    *("output", "parent", "speculation_log", "exn_vt_stack", "distributed_state", "exec_recorder"),
    *("package", "gi_exc_state"),
    # Caches that are not called so, and what never changes but is long.
    *("_import_source_memo", "_cell_and_freevars", "is_non_empty_graph"),
    *("nn_modules_globals_vt", "_globals_dict_source"),
    *("instructions", "indexof", "f_globals", "f_builtins", "f_locals", "code_options"),
}
_OF_THE_SIDE_EFFECTS = {
    *("store_attr_mutations", "attr_mutation_kinds", "tensor_hooks"),  # heap.py has these
    # They only grow, and an entry from a side that is not taken does nothing.
    *("id_to_variable", "keepalive", "mutation_user_stacks", "mutated_sources"),
    *("save_for_backward", "_has_existing_dict_mutation"),
    "output_graph_weakref",
}
_PLAIN = (bool, int, str, bytes, type(None))
_DEEPEST = 3


def state_of(value: Any, depth: int = 0) -> Any:
    """Equal at two moments only if `value` has not changed in place in between. It looks into
    containers and into dynamo's own helpers. Other objects stand for themselves."""
    if is_a(value, _PLAIN):
        return value
    if depth == _DEEPEST or is_a(value, (VariableTracker, Source)):
        return object, id(value)
    if is_a(value, random.Random):
        return value.getstate()
    if is_a(value, Counted):
        return id(value), value.taken
    if is_a(value, Iterator):
        return object()  # nothing shows how far it has got
    if is_a(value, Mapping):
        return [(state_of(k, depth + 1), state_of(x, depth + 1)) for k, x in value.items()]
    if is_a(value, (Sequence, Set)):
        return [state_of(each, depth + 1) for each in value]
    is_a_helper = type(value).__module__.startswith("torch._dynamo") and depth == 0
    return id(value), state_of(getattr(value, "__dict__", None) if is_a_helper else None, 1)


class UnlistedState:
    def __init__(self, translator: Any, effects: Any) -> None:
        fields = {k: v for k, v in vars(translator).items() if k not in _OF_A_TRANSLATOR}
        fields |= {k: v for k, v in vars(effects).items() if k not in _OF_THE_SIDE_EFFECTS}
        # In a checkpoint, an attribute may be set if it is put back, and is then as it was.
        deferred = fields.get("deferred_attr_mutations", {})
        fields["deferred_attr_mutations"] = {k: v for k, v in deferred.items() if v[0] != v[1]}
        self._fields = {k: state_of(v) for k, v in fields.items() if "_cache" not in k}

    def first_difference(self, other: "UnlistedState") -> str | None:
        names = sorted({*self._fields, *other._fields})
        return next((x for x in names if self._fields.get(x) != other._fields.get(x)), None)
