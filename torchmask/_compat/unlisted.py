"""The fields of dynamo's interpreter that torchmask neither saves nor knows to be harmless.

A side of a branch that changes one is refused. So a field that a later torch adds can cause a
refusal, but cannot carry one side's state into the other.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from torchmask._compat.activation import REGISTERS
from torchmask._compat.variables import is_a

_OF_A_TRANSLATOR = {
    *REGISTERS,
    # For messages and names.
    *("current_instruction", "lineno", "latest_bytecode_queue", "num_calls", "nn_module_stack"),
    *("_pycode_last_varname", "_pycode_varname_counter"),
    *("_parent_frame_summary", "_parent_frame_summary_inst"),
    # For graph breaks, which end a trace with an open branch.
    *("current_instruction_push", "current_speculation", "error_on_graph_break", "start_point"),
    *("has_no_inlined_calls", "is_child_tracer_active", "inconsistent_side_effects"),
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


def _snapshot(value: Any) -> Any:
    """Of containers. Other objects stand for themselves."""
    if is_a(value, _PLAIN):
        return value
    if is_a(value, Mapping):
        return [(_snapshot(key), _snapshot(each)) for key, each in value.items()]
    if is_a(value, (Sequence, Set)):
        return list(map(_snapshot, value))
    return object, id(value)


class Unlisted:
    def __init__(self, translator: Any, effects: Any) -> None:
        fields = {k: v for k, v in vars(translator).items() if k not in _OF_A_TRANSLATOR}
        fields |= {k: v for k, v in vars(effects).items() if k not in _OF_THE_SIDE_EFFECTS}
        # In a checkpoint, an attribute may be set if it is put back, and is then as it was.
        deferred = fields.get("deferred_attr_mutations", {})
        fields["deferred_attr_mutations"] = {k: v for k, v in deferred.items() if v[0] != v[1]}
        self._fields = {k: _snapshot(v) for k, v in fields.items() if "_cache" not in k}

    def first_difference(self, other: "Unlisted") -> str | None:
        names = sorted({*self._fields, *other._fields})
        return next((x for x in names if self._fields.get(x) != other._fields.get(x)), None)
