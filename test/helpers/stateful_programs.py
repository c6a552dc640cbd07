"""Generated programs whose state outlives a call: counts, tensors with two names, and writes.

Each is called six times on one state, and whatever any call left behind is compared at the end.
For a longer search than the tests make: make sweep-states
"""

import random
import sys

import programs
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torchmask
from torchmask._compile.report.wording import STATIC_REFUSAL

AGREES, REFUSED = "agrees", "refused by static=True"
CONDITIONS = ["m.any()", "m.all()", "len(x[m]) > 1", "m[0]", "state.count > 2", "x[0, 0] > 0"]
TENSORS = ["state.a", "state.b", "state.table['last']", "y", "y"]
VALUES = [
    *["x * 2", "x.t() * 2", "x.detach() + 1", "torch.zeros(3, 3).double()", "x[m].sum() * x"],
    *["{tensor}", "{tensor}", "{tensor}.t()", "{tensor}.contiguous()", "{tensor} + {tensor}"],
    *["{tensor}.clone()", "{tensor}.reshape(-1).view(3, 3)", "x * {number}"],
]
NUMBERS = ["state.count", "state.last", "len(x[m])", "n", "n", "m.sum().item()"]
STATEMENTS = [
    *["y = {value}", "y = {value}", "y = {value} if {condition} else {value}"],
    *["{stored} = ({value}).detach()", "{stored} = {stored}", "{stored} = {stored} + 1"],
    *["{stored}.add_(1)", "{stored} += 1", "{stored}[m] = 0", "{stored}.contiguous().mul_(2)"],
    *["y = y.clone(); y[0] += 1", "torch.relu_(y.detach().reshape(-1)) if frozen else None"],
    *["state.count += len(x[m])", "state.last = {number}", "n = {number}", "n += {number}"],
    "total = total + ({value}).sum() * (1 + {tensor}.is_contiguous())",
    "total = total + ({tensor} is {tensor}) + 2 * {tensor}.requires_grad",
    "total = total + {number} / 2 + isinstance({number}, int)",
]


class State:
    def __init__(self, shares):
        self.a = torch.arange(9.0).double().view(3, 3)
        self.b = self.a if shares else -self.a
        self.table, self.count, self.last = {"last": self.a + 1}, 0, 0


def source_of(seed):
    chance = random.Random(seed)
    kinds = {"condition": CONDITIONS, "tensor": TENSORS, "stored": TENSORS[:3]}
    kinds |= {"value": VALUES, "number": NUMBERS}

    def filled(text):
        while "{" in text:
            head, _, rest = text.partition("{")
            kind, _, tail = rest.partition("}")
            text = head + chance.choice(kinds[kind]) + tail
        return text

    lines = ["y, n, total, frozen = x + 1, len(x[~m]), x.sum(), not x.requires_grad"]
    for _ in range(chance.randint(3, 5)):
        statement = filled(chance.choice(STATEMENTS))
        is_on_a_side = chance.random() < 0.4
        lines += [filled("if {condition}:"), f"    {statement}"] if is_on_a_side else [statement]
    lines.append("return total + (y * state.a + state.b * 3 + state.table['last']).sum(), n")
    return "\n    ".join(["def program(x, m, state):", *lines])


def history(program, calls, state):
    """A number is kept as it was stored, and read only after the last call."""
    found = []
    for x, *rest in calls:
        x = x.detach().clone().requires_grad_(x.requires_grad)
        results = tree_leaves(program(x, *rest, state))
        trained = [each.sum() for each in results if getattr(each, "requires_grad", False)]
        found += torch.autograd.grad(trained, x, materialize_grads=True) if trained else ()
        left = [*results, *tree_leaves(vars(state))]
        found += [each.detach().clone() if getattr(each, "ndim", 0) else each for each in left]
    return [torch.as_tensor(each).detach().double() for each in found]


def verdict_on(program, calls, make_state, backend="aot_eager"):
    torch.compiler.reset()
    expected = history(program, calls, make_state())
    try:
        got = history(torchmask.compile(program, static=True, backend=backend), calls, make_state())
    except RuntimeError as error:
        assert STATIC_REFUSAL in str(error) and "failed" not in str(error), error
        return f"{REFUSED}: {str(error).splitlines()[1].partition(': ')[2][:110]}"
    assert_close(got, expected, equal_nan=True)
    return AGREES


def check(seed, backend="aot_eager"):
    source, generator = source_of(seed), torch.Generator().manual_seed(seed)
    calls = [
        (
            torch.randn(3, 3, generator=generator).double().requires_grad_(seed % 2 == 0),
            torch.randperm(3, generator=generator) < count,
        )
        for count in (2, 0, 1, 3, 0, 2)
    ]
    try:
        program = programs.function_of(source)
        return verdict_on(program, calls, lambda: State(shares=seed % 3 == 0), backend)
    except AssertionError as error:
        raise AssertionError(f"\n{source}\n{error}") from error


if __name__ == "__main__":
    sys.exit(programs.main(check, __doc__))
