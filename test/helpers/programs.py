"""Draws small masked programs from a seed, and holds torchmask.compile against eager code on them.

For a longer search than the tests make: python test/helpers/programs.py --count 5000
"""

import argparse
import contextlib
import functools
import math
import random
import re
import sys
import zlib

import comparison
import layouts
import long_run
import torch
import torch.utils.checkpoint
from opinfos import torchs_module

import torchmask

ROWS, COLUMNS = 5, 3

# The arguments: x and y of [ROWS, COLUMNS], w of [COLUMNS, COLUMNS], the integers i of [ROWS], the
# row masks m and k, and the element mask e. Kinds of value: "rows" is a selection of [?, COLUMNS],
# "vector" one of [?], "index" a vector of row numbers, "dense" is like x, and "small" is any other.
# In a template, {kind} is a value of that kind, {same} the first again, and {mask} a row mask.
# {way} is one of the sweep's ways to select. {unary}, {binary} and {reduction} are from op_db.
MASKS = ["m", "m", "m", "m", "~m", "k", "(m & k)", "(i > 1)", "(y[:, 0] > 0)"]
FIRST_STEPS = {"rows": "{way}(x, m)", "vector": "x[e]", "index": "i[m]"}
STEPS = {
    "rows": [
        *["{dense}[{mask}]", "{way}({dense}, {mask})"] * 2,
        *["{unary}({rows})", "{binary}({rows}, {same}.flip(0))", "{binary}({rows}, w[0])"] * 3,
        "{rows}.detach() * {same}", "{rows}[:-1] - {same}[1:].detach()", "{rows}.tanh()",
        "torch.full_like({rows}, 2) + {same}", "{rows}[len({same}) // 2 :]", "{rows}[1:3]",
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
        *["{dense}[e]", "{unary}({vector})", "{reduction}({rows}, 1)"] * 3,
        "{way}({dense}.flatten(), e.flatten())", "{vector}[1:]", "{vector}.flip(0)",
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
        *["at_each_position({rows})", "at_each_position({vector})", "{reduction}({rows}, 0)"] * 7,
        "({index} // {mask}.sum()).sum()", "w * (1 / len({rows}))", "torch.trapezoid({vector})",
        "{rows}.sum() if len({same}) == len({vector}) else w.sum()", "largest_or_zero({rows})",
        "{rows}.amax(0) if len({same}) else w[0] * 1", "w * math.sqrt(len({vector}) - 1)",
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


@functools.cache
def operators_of_op_db():
    """By kind and name. Each gives float64, and gets arguments inside its domain."""
    op_db = torchs_module()

    def unary(op, shift):
        return lambda x: op(x.sigmoid() * 0.8 + shift).double()

    def binary(op, _):
        return lambda x, y: op(x, y.abs() + 0.5).double()

    def reduction(op, _):
        return lambda x, dim: op(x, dim=dim).double()

    x, found = torch.ones(2, 2, dtype=torch.float64), {}
    for wrap, infos, example in (
        (unary, op_db.unary_ufuncs, [x]),
        (binary, op_db.binary_ufuncs, [x, x]),
        (reduction, op_db.reduction_ops, [x, 0]),
    ):
        for info in infos:
            low = getattr(info, "domain", (None,))[0]
            function = wrap(info.op, max(low or 0, 0) + 0.1)
            module = str(getattr(info.op, "__module__", ""))
            is_own = not module.startswith(("torch.testing", "torch._refs"))  # users call neither
            with contextlib.suppress(Exception):  # it takes, or gives, something else
                if is_own and function(*example).dtype == torch.float64:
                    found[wrap.__name__, info.full_name] = function
    return found


def largest_or_zero(selection):
    try:
        return selection.amax()
    except (RuntimeError, IndexError):
        return selection.new_zeros(())


class Writer:
    """Draws the lines of one program."""

    def __init__(self, seed):
        self.chance, self.lines, self.indent = random.Random(seed), [], "    "
        self.values = {"dense": ["x", "y"], "rows": [], "vector": [], "index": [], "small": []}

    def write(self, line):
        self.lines.append(self.indent + line)

    def filled(self, template):
        chance, values, chosen = self.chance, self.values, {}

        def fill(found):
            name = found[1]
            if name == "mask":
                return chance.choice(MASKS)
            if name == "way":
                return f"WAYS[{chance.choice(list(layouts.WAYS))!r}]"
            if name in ("unary", "binary", "reduction"):
                # By rank, so that an operator that another torch adds changes few programs.
                salt, own = chance.random(), [x for x in operators_of_op_db() if x[0] == name]
                return f"OPS[{min(own, key=lambda x: zlib.crc32(f'{x}{salt}'.encode()))}]"
            if name.startswith("same"):
                return chosen[name.partition("_")[2] or "first"]
            while not values[name]:
                self.add(name)
            value = values[name][-1] if chance.random() < 0.6 else chance.choice(values[name])
            chosen.setdefault("first", value), chosen.setdefault(name, value)
            return value

        return re.sub(r"\{(\w+)\}", fill, template)

    def expression(self, kind):
        is_first = kind in FIRST_STEPS and not self.values[kind] and self.chance.random() < 0.6
        return self.filled(FIRST_STEPS[kind] if is_first else self.chance.choice(STEPS[kind]))

    def add(self, kind):
        text = self.expression(kind)
        name = kind and f"{kind[0]}{len(self.lines)}"
        self.write(f"{name} = {text}" if kind else text)
        self.values.get(kind, []).append(name)
        return name


def source_of(seed):
    writer = Writer(seed)
    chance, values = writer.chance, writer.values
    for _ in range(chance.randint(1, 3)):
        writer.add(chance.choice(["rows", "rows", "vector", "vector", "dense", None, None]))
    writer.add("small")
    results = ", ".join([*values["small"], *(f"{each} + 0" for each in values["dense"][2:][-1:])])
    return "\n".join(["def program(x, y, w, i, m, k, e):", *writer.lines, f"    return {results}"])


def function_of(source, **names):
    names |= {"torch": torch, "torchmask": torchmask, "F": torch.nn.functional}
    names["checkpoint"] = torch.utils.checkpoint.checkpoint
    names |= {"math": math, "largest_or_zero": largest_or_zero}
    names["at_each_position"] = layouts.at_each_position
    names["WAYS"] = {name: way.select for name, way in layouts.WAYS.items()}
    names["OPS"] = operators_of_op_db() if "OPS[" in source else {}
    exec(source, names)
    return names["program"]


def draw_arguments(generator, count, rows=ROWS, poisoned=False, trains=False):
    """`m` selects `count` rows, and `e` as many elements. Dropped places of x may be NaN."""

    def mask(size, count):
        return torch.randperm(size, generator=generator) < (size if count == "all" else count)

    x, y = torch.randn(2, rows, COLUMNS, dtype=torch.float64, generator=generator).unbind()
    w = torch.randn(COLUMNS, COLUMNS, dtype=torch.float64, generator=generator)
    m, e = mask(rows, count), mask(rows * COLUMNS, count).view(rows, COLUMNS)
    if poisoned:
        x = x.masked_fill(~(m[:, None] | e), torch.nan)
    x, y, w = (each.clone().requires_grad_(trains).clone() for each in (x, y, w))  # writable
    i = torch.randint(ROWS, (rows,), generator=generator)
    return x, y, w, i, m, torch.rand(rows, generator=generator) < 0.5, e


def check(seed, backend="aot_eager"):
    """Raises AssertionError, or returns what became of the program."""
    source, chance = source_of(seed), random.Random(-seed - 1)
    generator = torch.Generator().manual_seed(seed)
    trains, dynamic = chance.random() < 0.6, chance.random() < 0.1
    static, packed = {"static": True}, {"capacity": 1.0}
    options = chance.choice([{}, {}, {}, static, static, static, static, packed, static | packed])
    if "largest_or_zero" in source:  # static=True asserts, and no except clause catches that
        options = {}
    options = options | {"backend": backend, "dynamic": dynamic or None}
    # torch leaves topk's choice among NaNs open, and traces another gradient of a NaN in prod.
    poisoned = None if re.search("topk|prod", source) else 1
    calls = [
        draw_arguments(generator, count, ROWS + dynamic * (n % 2), n == poisoned, trains)
        for n, count in enumerate([2, 3, 1, 0, "all", 4])
    ]

    def verdict_on(source):
        return comparison.verdict_on(function_of(source), calls, stops_at_stock=True, **options)

    try:
        return verdict_on(source)
    except AssertionError as error:
        if "compiled code raises no error" not in str(error):
            raise AssertionError(f"{trains=}, {options}\n{source}\n{error}") from error
    # Code whose result nothing reads is dropped with its errors, so now every result is read.
    names = re.findall(r"^    (\w+) = ", source, re.MULTILINE)
    source += "".join(f", {each}.sum()" for each in names)
    try:
        return verdict_on(source) and "loses an error of dead code"
    except AssertionError as error:
        raise AssertionError(f"{trains=}, {options}\n{source}\n{error}") from error


def main(check=check, description=__doc__):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--backend", default="aot_eager")
    arguments = long_run.parse(parser)
    seeds = range(arguments.first + arguments.count)
    jobs = ((f"seed {each}", functools.partial(check, each, arguments.backend)) for each in seeds)
    return int(long_run.run(jobs, arguments) > 0)


if __name__ == "__main__":
    sys.exit(main())
