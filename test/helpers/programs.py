"""Draws small masked programs from a seed, and holds torchmask.compile against eager code on them.

For a longer search than the tests make: python test/helpers/programs.py --count 2000
"""

import argparse
import logging
import random
import re
import sys
import warnings
from collections import Counter

import torch
import torch.utils.checkpoint

import torchmask

ROWS, COLUMNS = 5, 3

# The arguments: x and y of [ROWS, COLUMNS], w of [COLUMNS, COLUMNS], the integers i of [ROWS], the
# row masks m and k, and the element mask e. Kinds of value: "rows" is a selection of [?, COLUMNS],
# "vector" one of [?], "index" a vector of row numbers, "dense" is like x, and "small" is any other.
# In a template, {kind} is a value of that kind, {same} the first again, and {mask} a row mask.
MASKS = ["m", "m", "m", "m", "~m", "k", "(m & k)", "(i > 1)", "(y[:, 0] > 0)"]
FIRST_STEPS = {"rows": "x[m]", "vector": "x[e]", "index": "i[m]"}
STEPS = {
    "rows": [
        *["{dense}[{mask}]"] * 4,
        "{dense}[{mask}, :]", "{dense}.t()[:, {mask}].t()", "{dense}[{index}]",
        "{dense}.index_select(0, {index})", "{rows} * {same}.sin()", "{rows} + {rows}",
        "{rows} - y[0]", "{rows}.abs().add(1).log()", "{rows}.relu() * w[0]", "{rows} @ w",
        "{rows}.softmax(0)", "{rows}.log_softmax(1)", "{rows}.cumsum(0)", "{rows}.flip(0)",
        "{rows}[1:]", "{rows}[:-1]", "{rows}[:2]", "{rows}[::2]", "{rows}[-2:]",
        "{rows}[1:] - {same}[:-1]", "torch.cat([{rows}, {rows}])",
        "torch.cat([{dense}[:2], {rows}])", "{rows}.sort(0).values",
        "{rows}.sort(0, descending=True).values", "{rows}[{same}[:, 0] > 0]",
        "{rows} - {same}.mean(0)", "{rows}.flatten().view(-1, 3)", "{rows}.repeat(2, 1)",
        "{vector}[:, None].expand(-1, 3)", "{vector}[:, None] * w[1]", "{rows}.clamp(-1, 1)",
        "F.layer_norm({rows}, (3,), w[0], w[1])", "F.normalize({rows}, dim=1)",
        "{rows}[{same}[:, 1].argsort()]", "torch.where({rows} > 0, {same}, 0.5)",
        "{rows}.roll(1, 1)", "F.pad({rows}, (0, 0, 1, 0))", "torch.ones_like({rows})",
        "{rows} / len({same})", "{rows} * {dense}", "F.embedding({index}, {dense})",
        "({rows} @ {same}.t()) @ {same}",
    ],
    "vector": [
        *["{dense}[e]"] * 3,
        "{dense}.masked_select(e)", "{dense}.masked_select({mask}[:, None])", "{dense}[{mask}, 1]",
        "{dense}[torch.where(e)]", "{rows}.flatten()", "{rows}.t().reshape(-1)", "{rows}.sum(1)",
        "{rows}[:, 0]", "{rows}.amax(1)", "{rows}.norm(dim=1)", "{vector} * {vector}",
        "{vector}.tanh()", "{vector}[{same} > 0]", "{vector}.cumsum(0)", "{vector}.diff()",
        "{vector}.softmax(0)", "{vector}.sort().values", "{vector} * torch.arange(len({same}))",
        "{vector}.cumprod(0)", "{vector}[:, None].squeeze(1)", "{dense}[{mask}, i[{mask}] % 3]",
        "{rows}.max(1).values", "{rows}.gather(1, {same}.argmax(1, keepdim=True))[:, 0]",
        "(7 // ({index} + 1)).double()", "{vector}.cummax(0).values", "{rows}.var(1)",
    ],
    "index": [
        "{mask}.nonzero()[:, 0]", "torch.where({mask})[0]", "e.nonzero(as_tuple=True)[0]",
        "i[{mask}]", "{index}.flip(0)", "{index}[{same} > 1]",
    ],
    "dense": [
        "{dense} * 2", "{dense}.flip(0) + {same}", "{dense}.clone()",
        "{dense}.index_add(0, {index}, y[{same_index}])", "{dense}.masked_scatter(e, {vector})",
        "{dense}.masked_scatter(e, {dense}[e].cos())", "{dense}.index_put(({mask},), {rows})",
        "{dense} - {rows}.sum(0)", "{dense}.index_put(({index},), w[0], accumulate=True)",
        "{dense}.index_fill(0, {index}, 2.0)",
    ],
    "small": [
        *(f"{{{kind}}}.{how}" for kind in ("rows", "vector") for how in (
            "sum()", "mean()", "amax()", "min()", "var()", "std()", "prod()", "logsumexp(0)",
            "mean(0)", "argmax()", "norm()", "sum(0, keepdim=True)", "median()", "gt(0).any()",
            "gt(-1).all()", "square().mean().sqrt()", "min(0).indices", "topk(2, 0).values",
            "var(0, correction=0)",
        )),
        "{rows}[0]", "{rows}[-1]", "{vector}[1]", "{rows}.t() @ {same}", "{vector} @ {same}",
        "{vector}.sum() / max(len({same}), 1)", "{rows}.squeeze().sum(0)",
        "x[0, 0].new_tensor(1) * {rows}.numel()", "F.mse_loss({rows}, {rows})",
        "F.smooth_l1_loss({vector}, {same}.cos(), reduction='sum')",
        "F.cross_entropy({dense}[m], i[m] % 3)", "{rows}.view(2, -1).sum(1)", "{vector}",
        "F.binary_cross_entropy_with_logits({vector}, {same}.sigmoid().detach())",
        "F.batch_norm({rows}, None, None, w[0], w[1], True).square().sum(0)",
        "checkpoint(lambda t: t[m].exp().sum(), {dense}, use_reentrant=False)",
        "torch.vmap(lambda t: t[m].sin().sum())({dense}.t())",
    ],
    None: [
        "{dense}[m] = {dense}[m] * 2", "{dense}[{mask}] = {rows}", "{dense}[{mask}] += {rows}",
        "{dense}[{mask}] = 0.5", "{dense}[e] = {vector}", "{dense}[e] *= 3",
        "{dense}[e] -= {same}[e].max()", "{dense}[~m] = {dense}[~m]",
        "{dense}[~m] += {dense}[~m].sin()", "{dense}[{mask}] = w[0]",
        "{dense}[m, :] = {same}[m, :] + w[:2]", "{dense}[{mask}, 0] = 1.0", "{dense}[m] = w[:2]",
        "{dense}[m, 1:] = {dense}[m, :2]", "{dense}[torch.where(e)] = {dense}[e] + 1",
        "{dense}.t()[:, m] = {dense}[m].t()", "{dense}.add_({same}.flip(0))", "{dense}.mul_(2)",
        "{dense}[0] = 1.0", "{dense}.masked_scatter_(e, {dense} + 1)",
        "{dense}[m] = {same}.flip(0)[m]", "{rows}.mul_(2)", "{rows}[:, 0] = 1.0", "{rows}[0] += 1",
        "{vector}[{same} < 0] = 0", "{rows}[1:] *= 2", "k |= m", "m.logical_not_()",
        "i.add_(1).remainder_(5)", "torch._check(len({rows}) == 2)",
        "{dense}[m] += w[:2]", "{dense}[m] = {same}[m] * w[:2]", "{dense}[m] = {same}[m] + w[:2]",
    ],
}  # fmt: skip


def source_of(seed):
    chance = random.Random(seed)
    values = {"dense": ["x", "y"], "rows": [], "vector": [], "index": [], "small": []}
    lines = []

    def add(kind):
        is_first = kind in FIRST_STEPS and not values[kind] and chance.random() < 0.6
        template, chosen = FIRST_STEPS[kind] if is_first else chance.choice(STEPS[kind]), {}

        def fill(found):
            name = found[1]
            if name == "mask":
                return chance.choice(MASKS)
            if name.startswith("same"):
                return chosen[name.partition("_")[2] or "first"]
            while not values[name]:
                add(name)
            value = values[name][-1] if chance.random() < 0.6 else chance.choice(values[name])
            chosen.setdefault("first", value), chosen.setdefault(name, value)
            return value

        text = re.sub(r"\{(\w+)\}", fill, template)
        name = kind and f"{kind[0]}{len(lines)}"
        lines.append(f"{name} = {text}" if kind else text)
        values.get(kind, []).append(name)

    for _ in range(chance.randint(1, 4)):
        add(chance.choice(["rows", "rows", "vector", "vector", "dense", None, None]))
    for _ in range(chance.randint(1, 2)):
        add("small")
    results = ", ".join([*values["small"], values["dense"][-1] + " + 0"])
    return "\n    ".join(["def program(x, y, w, i, m, k, e):", *lines, f"return {results}"])


def function_of(source):
    names = {"torch": torch, "torchmask": torchmask, "F": torch.nn.functional}
    names["checkpoint"] = torch.utils.checkpoint.checkpoint
    exec(source, names)
    return names["program"]


def draw_arguments(generator, count, rows=ROWS, poisoned=False):
    """`m` selects `count` rows, and `e` as many elements. Dropped places of x may be NaN."""

    def mask(size, count):
        return torch.randperm(size, generator=generator) < (size if count == "all" else count)

    x, y = torch.randn(2, rows, COLUMNS, dtype=torch.float64, generator=generator).unbind()
    w = torch.randn(COLUMNS, COLUMNS, dtype=torch.float64, generator=generator)
    m, e = mask(rows, count), mask(rows * COLUMNS, count).view(rows, COLUMNS)
    if poisoned:
        x = x.masked_fill(~(m[:, None] | e), torch.nan)
    i = torch.randint(ROWS, (rows,), generator=generator)
    return x, y, w, i, m, torch.rand(rows, generator=generator) < 0.5, e


def observe(function, arguments, trains):
    """The results, the arguments afterwards, and the gradients of both."""
    leaves = [
        each.clone().requires_grad_(trains and each.is_floating_point()) for each in arguments
    ]
    copies = [each.clone() for each in leaves]
    outputs = [*function(*copies), *copies]
    losses = [
        (each * torch.linspace(1, 2, each.numel()).view(each.shape)).sum()
        for each in outputs
        if each.requires_grad
    ]
    return outputs, torch.autograd.grad(sum(losses), leaves[:3]) if trains else ()


def outcome(function, arguments, trains):
    try:
        return observe(function, arguments, trains)
    except Exception as error:
        return error


def disagreement(ours, eager):
    if isinstance(eager, Exception):
        return None if isinstance(ours, Exception) else f"no error, but eager has {eager!r}"
    if isinstance(ours, Exception):
        return f"raises {ours!r}"
    try:
        torch.testing.assert_close(ours, eager, equal_nan=True, rtol=1e-6, atol=1e-6)
    except AssertionError as error:
        return str(error)
    return None


def check(seed, backend="aot_eager"):
    """Raises AssertionError, or returns what became of the program."""
    source, chance = source_of(seed), random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    trains, dynamic = chance.random() < 0.7, chance.random() < 0.2
    options = chance.choice([{}, {}, {}, {"static": True}, {"capacity": 1.0}])
    calls = [
        draw_arguments(generator, count, ROWS + dynamic * (n % 2), poisoned=n == 1)
        for n, count in enumerate([2, 3, 1, 0, "all", 4])
    ]
    eager = [outcome(function_of(source), each, trains) for each in calls]
    if all(isinstance(each, Exception) for each in eager):
        return "always an error"

    def compare(compiler, **own):
        torch.compiler.reset()
        compiled = compiler(function_of(source), backend=backend, dynamic=dynamic or None, **own)
        return [outcome(compiled, each, trains) for each in calls]

    results, stock = compare(torchmask.compile, **options), None
    for index, (ours, expected) in enumerate(zip(results, eager, strict=True)):
        if options.get("static") and re.search(r"static=True\):|tracing assumed", repr(ours)):
            return "refused, as static=True may"
        if problem := disagreement(ours, expected):
            stock = stock or compare(torch.compile)
            # Where torch.compile fails too, an error is no worse. A wrong value is always wrong.
            if (
                isinstance(stock[index], Exception)
                == isinstance(ours, Exception)
                != isinstance(expected, Exception)
            ):
                return "differs as torch.compile does"
            setting = f"seed {seed}, call {index}, {trains=}, {dynamic=}, {options}"
            alike = "" if disagreement(stock[index], expected) is None else " (torch.compile too)"
            raise AssertionError(f"{setting}{alike}\n{source}\n{problem[:600]}")
    return "agrees"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--backend", default="aot_eager")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    verdicts = Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            verdicts[check(seed, arguments.backend)] += 1
        except AssertionError as error:
            verdicts["FAILED"] += 1
            print(error, end="\n\n", flush=True)
    print(dict(verdicts))
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
