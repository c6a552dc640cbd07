"""The Python objects of a trace at one moment: saved, put back, and merged. It imports dynamo.

Every field of a variable counts as state unless it is listed as a cache. So a field that a later
torch adds is merged or causes a refusal, as far as `state_of` can see into it.
"""

import copy
import operator
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import variables as kinds
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.base import (
    AttributeMutationExisting,
    AttributeMutationNew,
    ValueMutationExisting,
    ValueMutationNew,
)
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._guards import Source

from torchmask._compat.cursors import Cursor, install_cursor
from torchmask._compat.unlisted import state_of
from torchmask._compat.variables import Placeholder, Variable, is_a, unwrapped

Fields = dict[str, Any]

_CACHES = {
    *("source", "source_location", "mutation_type", "dict_vt", "original_items", "annotations"),
    *("should_reconstruct_all", "_checking_python_constant", "_looked_up_attrs", "ban_mutation"),
    *("_subobj_from_class", "is_state_mutated", "nn_module_stack_source", "_base_methods"),
}
_OF_A_GENERATOR = (
    *("stack", "symbolic_locals", "block_stack", "instruction_pointer", "generated_items"),
    *("frame_state", "generator_exhausted", "f_code", "accept_prefix_inst"),
)
_EXAMPLES = ("value", "cm_obj")  # the empty object that stands for a new one
_REAL_OBJECTS = (*_EXAMPLES, "f_globals", "wrapper_obj")
_LEAVES = (kinds.ConstantVariable, kinds.SymNodeVariable, LazyVariableTracker, Placeholder)
_CONSTANTS = (kinds.ConstantVariable, *kinds.ConstantVariable.__subclasses__())
_PLAIN = {type(None), bool, int, str, *_CONSTANTS}
_OPAQUE = "what cannot be put back"  # an entry among the fields
_EQUAL_BY_VALUE = (
    *(int, str, bytes, set, frozenset, Source, torch.dtype, torch.device, torch.Size),
    *(types.MethodType, types.BuiltinMethodType),
)


class _Real:
    """An object of the program's, which is neither copied nor looked into."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass
class _State:
    """Of the opaque objects among some fields."""

    parts: list[Any]

    def __bool__(self) -> bool:
        return bool(self.parts)


def _is_object(value: Any) -> bool:
    is_variable = is_a(value, kinds.VariableTracker) and not is_a(value, _LEAVES)
    return is_variable or is_a(value, InstructionTranslatorBase)


def _has_type(value: Any, *mutation_types: type) -> bool:
    return isinstance(vars(value).get("mutation_type"), mutation_types)


def is_the_callers(value: Any) -> bool:
    """Whether the object existed before the compiled function was called."""
    return _has_type(value, ValueMutationExisting, AttributeMutationExisting)


def _is_mutable(value: Any) -> bool:
    is_new = _has_type(value, ValueMutationNew, AttributeMutationNew)
    is_running = is_a(value, (InstructionTranslatorBase, kinds.IteratorVariable))
    return not is_a(value, kinds.TupleVariable) and (is_new or is_running or is_the_callers(value))


def _is_opaque(value: Any) -> bool:
    """Whether it may change in place in a way that cannot be put back."""
    known = (kinds.VariableTracker, InstructionTranslatorBase, list, tuple, dict, _Real, Cursor)
    return not (value is None or is_a(value, (*known, *_EQUAL_BY_VALUE)))


def _copied(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) is Cursor:
        return copy.copy(value)
    return value.copy() if is_a(value, (list, dict, set)) else value


def _fields_of(owner: Any) -> Fields:
    own = vars(owner)
    if is_a(owner, kinds.TensorVariable):
        return {"proxy": own["proxy"]}  # the rest follows the fake tensor
    if is_a(owner, InstructionTranslatorBase):
        return {name: _copied(own[name]) for name in _OF_A_GENERATOR if name in own}
    install_cursor(owner)
    given = own.get("init_args") if is_a(owner, kinds.TupleVariable) else None
    if given and type(given[0]) is not kinds.TupleVariable:  # `_replace` gives a spent `map`
        own["init_args"] = [kinds.TupleVariable(list(owner.items)), *given[1:]]
    kept = ((name, value) for name, value in own.items() if name not in _CACHES)
    fields = {name: _Real(x) if name in _REAL_OBJECTS else _copied(x) for name, x in kept}
    return fields | {_OPAQUE: _State([state_of(x) for x in fields.values() if _is_opaque(x)])}


def _variables_in_keys(container: Any) -> list[Variable]:
    """Of a dict or a set. Dynamo wraps each, to hash it."""
    return [key.vt for key in container if not is_a(key, str) and hasattr(key, "vt")]


def _have_same_keys(a: Any, b: Any) -> bool:
    """1 equals True and 1.0, but the program could tell them apart."""
    if is_a(a, dict) and list(a) != list(b):
        return False
    shared = set(map(id, a)) & set(map(id, b))
    own = (_variables_in_keys(key for key in each if id(key) not in shared) for each in (a, b))
    return operator.eq(*(sorted(map(_name_of, each)) for each in own))


def _is_same(a: Any, b: Any) -> bool:
    """Without looking into objects."""
    a, b = unwrapped(a), unwrapped(b)
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is _State:
        return bool(a == b)
    if type(a) is _Real:
        is_container = is_a(a.value, (list, dict, set))
        return a.value is b.value or (not is_container and _is_same(a.value, b.value))
    if type(a) is Cursor:
        return bool(a.place == b.place)
    if is_a(a, dict):
        return _have_same_keys(a, b) and _is_same(list(a.values()), list(b.values()))
    if is_a(a, set):
        return bool(a == b) and _have_same_keys(a, b)
    if is_a(a, (list, tuple)):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if is_a(a, kinds.ConstantVariable):
        return _is_same(a.value, b.value)
    return repr(a) == repr(b) if is_a(a, (float, complex)) else is_a(a, _EQUAL_BY_VALUE) and a == b


def _write(owner: Any, fields: Fields) -> None:
    own = vars(owner)
    for name, value in fields.items():
        now = own.get(name)
        if type(value) in (_Real, _State) or (name in own and _is_same(now, value)):
            continue
        if type(now) is type(value) is list:  # an iterator may share it
            now[:] = value
        elif type(now) is type(value) and is_a(now, dict):
            now.clear()
            now.update(value)
        else:
            own[name] = _copied(value)


def _by_key(items: Any) -> dict[Any, Any]:
    return items if is_a(items, dict) else dict(enumerate(items))


class Originals:
    """The caller's containers as they were when the trace first met them."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Variable, Fields | None]] = {}  # None if that was missed
        self._tracked = 0

    def note(self, variable: Variable) -> None:
        """An object of a subclass keeps its items in a variable of their own."""
        inner = (each for each in vars(variable).values() if is_a(each, kinds.VariableTracker))
        for each in (variable, *inner):
            if id(each) not in self.by_id and _has_type(each, ValueMutationExisting):
                fields = None if each.mutation_type.is_modified else _fields_of(each)
                self.by_id[id(each)] = each, fields

    def changed(self, effects: Any) -> list[Variable]:
        tracked = list(effects.id_to_variable.values())
        for each in tracked[self._tracked :]:
            self.note(each)
        self._tracked = len(tracked)
        return [each for each, _ in self.by_id.values() if each.mutation_type.is_modified]


class Heap:
    """What can be reached from `roots`, and what has changed in the caller's objects."""

    def __init__(self, effects: Any, originals: Originals, roots: Iterable[Any]) -> None:
        self._originals = originals
        self.attributes = {x: dict(own) for x, own in effects.store_attr_mutations.items()}
        self.kinds = {
            x: dict(own) for x, own in vars(effects).get("attr_mutation_kinds", {}).items()
        }
        self.hooks = len(effects.tensor_hooks)
        self.objects: dict[int, tuple[Any, Fields]] = {}
        pending = [*roots, *filter(is_the_callers, self.attributes), *originals.changed(effects)]
        cursors: list[Cursor] = []
        while pending:
            if type(value := pending.pop()) in _PLAIN:
                continue
            value = unwrapped(value)
            if is_a(value, (list, tuple)):
                pending += value
            elif is_a(value, (dict, set)):
                pending += _variables_in_keys(value)
                pending += value.values() if is_a(value, dict) else ()
            elif type(value) is Cursor:
                cursors.append(value)
                pending += [value.table, *value.owners]
            elif _is_object(value) and id(value) not in self.objects:
                if _has_type(value, ValueMutationExisting) and not value.mutation_type.is_modified:
                    continue
                self.objects[id(value)] = value, (fields := _fields_of(value))
                pending += [*fields.values(), *self.attributes.get(value, {}).values()]
        for cursor in cursors:  # so that the dict is merged even if only its iterator is needed
            found = (x for x, _ in self.objects.values() if vars(x).get("items") is cursor.table)
            cursor.owners[:] = cursor.owners or found

    def fields_of(self, owner: Any) -> Fields:
        found = self.objects.get(id(owner)) or self._originals.by_id.get(id(owner))
        if found and found[1] is None:
            raise Different(f"a {_name_of(owner)} of the caller's is changed")
        return (found and found[1]) or _fields_of(owner)

    def restore(self, effects: Any) -> None:
        for owner in (
            *(each for each, _ in self.objects.values()),
            *self._originals.changed(effects),
        ):
            _write(owner, fields := self.fields_of(owner))
            if (state := fields.get(_OPAQUE)) and state != _fields_of(owner).get(_OPAQUE):
                raise Different(f"one side changes a {_name_of(owner)}, which cannot be put back")
        effects.store_attr_mutations = self._restored(effects.store_attr_mutations, self.attributes)
        if hasattr(effects, "attr_mutation_kinds"):
            effects.attr_mutation_kinds = self._restored(effects.attr_mutation_kinds, self.kinds)

    def _restored(self, now: dict[Variable, Fields], saved: dict[Variable, Fields]) -> Any:
        """An object made since stays whole, as dynamo may have cached it: a Signature, say."""
        made = (x for x in now if _has_type(x, AttributeMutationNew) and id(x) not in self.objects)
        return {x: now[x] for x in made} | {x: dict(own) for x, own in saved.items()}

    def tensors(self) -> list[Variable]:
        return [each for each, _ in self.objects.values() if is_a(each, kinds.TensorVariable)]

    def changed_places(self, load: Callable[[Variable, str], Any]) -> list[tuple[Any, Any]]:
        """What the caller's attributes and items held before the call, and hold now, or None."""
        stores = ((x, own) for x, own in self.attributes.items() if is_the_callers(x))
        found = [(load(owner, name), new) for owner, own in stores for name, new in own.items()]
        for key in self.objects.keys() & self._originals.by_id.keys():
            old, new = (
                _by_key((each[key][1] or {}).get("items", ()))
                for each in (self._originals.by_id, self.objects)
            )
            found += [(value, new.get(place)) for place, value in old.items()]
        return found

    def replace_items(self, effects: Any, change: Callable[[Variable], Variable]) -> None:
        """In lists, tuples, dicts and attributes."""
        for owner, _ in self.objects.values():
            tables = [effects.store_attr_mutations.get(owner)]
            if type(owner) in (kinds.ListVariable, kinds.TupleVariable):
                owner.items = list(map(change, owner.items))
            elif is_a(owner, kinds.ConstDictVariable) and is_a(owner.items, dict):
                tables.append(owner.items)
            for table in filter(None, tables):
                table.update({key: change(value) for key, value in table.items()})


class Different(Exception):
    """Says what the two sides of a branch disagree on."""


def _name_of(variable: Any) -> str:
    try:
        return variable.python_type().__name__
    except (NotImplementedError, AttributeError):
        return "Python object"


class Merger:
    """Makes one heap of those of two sides. None stands for a value that a side no longer needs.

    `merge_leaves` gets two variables and whether they are stored on an object of the caller's. It
    returns None unless they are tensors or numbers.
    """

    def __init__(
        self,
        before: Heap,
        heaps: tuple[Heap, Heap],
        merge_leaves: Callable[[Any, Any, bool], Any],
        load: Callable[[Variable, str], Variable | None],
    ) -> None:
        self._before, self._heaps = before, heaps
        self._merge_leaves, self._load = merge_leaves, load
        self._merged: dict[tuple[int, int], Any] = {}
        self._partners: dict[int, Any] = {}
        self._results: list[tuple[Any, Fields, Fields, Fields]] = []
        self._is_stored = False
        if {each.hooks for each in heaps} != {before.hooks}:
            raise Different("one side registers a hook")

    def _is_old(self, value: Any) -> bool:
        return id(value) in self._before.objects or is_the_callers(value)

    def merge_old_objects(self, of_the_caller: bool) -> None:
        found = {key: x for heap in self._heaps for key, (x, _) in heap.objects.items()}
        for key, owner in found.items():
            if self._is_old(owner) and is_the_callers(owner) == of_the_caller:
                self._is_stored = of_the_caller
                pair = [owner if self._is_stored or key in x.objects else None for x in self._heaps]
                self._merge_contents(owner, *pair)
        self._is_stored = False

    def commit(self, effects: Any) -> None:
        for owner, fields, attributes, how_set in self._results:
            _write(owner, fields)
            if attributes:
                effects.store_attr_mutations[owner] = attributes
            if how_set:
                effects.attr_mutation_kinds[owner] = how_set

    def value(self, a: Any, b: Any) -> Any:
        a, b = unwrapped(a), unwrapped(b)
        given = [each for each in (a, b) if each is not None]
        if not given or (len(given) == 2 and not _is_object(a) and _is_same(a, b)):
            return b
        if all(is_a(each, kinds.VariableTracker) for each in given):
            key = id(a), id(b)
            if key not in self._merged:
                self._merge_variables(key, *(x if x is None else x.realize() for x in (a, b)))
            return self._merged[key]
        if len({type(each) for each in given}) == 1:
            if _is_object(given[0]):
                return self._merge_objects((id(a), id(b)), a, b)
            if is_a(given[0], (list, tuple, dict)):
                return self._merge_containers(a, b)
        if len(given) == 1:
            return given[0]
        raise Different("the sides leave an object in different states")

    def _merge_variables(self, key: tuple[int, int], a: Any, b: Any) -> None:
        given = [each for each in (a, b) if each is not None]
        if len(given) == 2 and _is_same(a, b):
            if _is_object(a) and _is_mutable(a) and not self._is_old(a):
                raise Different(f"both sides may change a {_name_of(a)}")
            self._merged[key] = b
        elif (leaf := self._merge_leaves(a, b, self._is_stored)) is not None:
            if leaf not in given and any(
                x in heap.attributes for x in given for heap in self._heaps
            ):
                raise Different("one side gives a tensor with attributes of its own")
            self._merged[key] = leaf
        elif len(given) == 1 and (not _is_object(given[0]) or self._is_old(given[0])):
            self._merged[key] = given[0]
        elif len({type(each) for each in given}) == 1 and _is_object(given[0]):
            self._merge_objects(key, a, b)
        else:
            names = [
                repr(x.value) if is_a(x, kinds.ConstantVariable) else _name_of(x) for x in given
            ]
            raise Different(f"one side gives {names[0]} and the other {names[-1]}")

    def _merge_objects(self, key: tuple[int, int], a: Any, b: Any) -> Any:
        given = [each for each in (a, b) if each is not None]
        if a is b or (len(given) == 1 and self._is_old(given[0])):
            return given[0]
        if any(map(_is_mutable, given)):
            target = given[-1]
            is_shared = any(self._partners.setdefault(id(x), key) != key for x in given)
            if is_shared or any(map(self._is_old, given)):
                raise Different(f"the sides choose between two {_name_of(target)} objects")
        else:
            target = copy.copy(given[-1])
            own = vars(target)  # with containers of its own, since the original may live on
            own.update({name: _copied(x) for name, x in own.items()})
        self._merged[key] = target
        if self._merge_contents(target, a, b) and target is not given[-1]:
            target.source = None
            if is_a(target, kinds.lists.SizeVariable):
                target.proxy = None
        return target

    def _merge_containers(self, a: Any, b: Any) -> Any:
        like = a if b is None else b
        keys, *others = (
            list(x) if is_a(x, dict) else range(len(x)) for x in (a, b) if x is not None
        )
        if others and not (_have_same_keys(a, b) if is_a(like, dict) else others == [keys]):
            raise Different("the sides leave different items in a list, tuple or dict")
        merged = [self._field(key, a, b) for key in keys]
        if is_a(like, dict):
            return type(like)(zip(keys, merged, strict=True))
        return like if _is_same(merged, list(like)) else type(like)(merged)

    def _field(self, key: Any, a: Any, b: Any) -> Any:
        values = [None if each is None else each[key] for each in (a, b)]
        if a is not None and b is not None and (values[0] is None) != (values[1] is None):
            raise Different("the sides leave an object in different states")
        return self.value(*values)

    def _merge_contents(self, target: Any, a: Any, b: Any) -> bool:
        """Returns whether the result differs from the last of the two."""
        pairs = list(zip((a, b), self._heaps, strict=True))
        of_a, of_b = (None if x is None else dict(heap.fields_of(x)) for x, heap in pairs)
        like: Any = of_a if of_b is None else of_b
        if of_a is not None and of_b is not None:
            is_new = a is not b and _has_type(a, AttributeMutationNew)
            ignored = _EXAMPLES if is_new else ("proxy",) * is_a(a, kinds.lists.SizeVariable)
            of_a |= {name: like[name] for name in ignored if name in like}
            if set(of_a) != set(of_b):
                raise Different("the sides leave an object in different states")
        fields = {name: self._field(name, of_a, of_b) for name in like}

        tables = [None if x is None else dict(heap.attributes.get(x, {})) for x, heap in pairs]
        if tables[0] and tables[1]:
            self._compare_orders(target, tables[0], tables[1])
        names = dict.fromkeys(name for table in tables for name in table or ())
        for table in (each for each in tables if each is not None):
            for name in names:
                if name not in table:
                    table[name] = self._load(target, name) if a is b else None
                    if table[name] is None:
                        raise Different(f"only one side sets the attribute {name}")
        attributes = {name: self._field(name, *tables) for name in names}
        how_set = {k: v for x, heap in pairs for k, v in heap.kinds.get(x, {}).items()}
        self._results.append((target, fields, attributes, how_set))
        return not _is_same(fields, like)

    def _compare_orders(self, owner: Variable, a: Fields, b: Fields) -> None:
        """`vars` shows the order in which attributes were first set."""
        orders = [[name for name in one if name in other] for one, other in ((a, b), (b, a))]
        if orders[0] != orders[1] and is_the_callers(owner):
            orders = [[x for x in each if self._load(owner, x) is None] for each in orders]
        if orders[0] != orders[1]:
            raise Different("the sides add attributes to an object in different orders")
