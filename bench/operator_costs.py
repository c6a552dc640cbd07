"""What each operator costs under inductor, beside what the table of operators says it does."""

import argparse
import re
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.measure import keep_memory_warm
from torchmask._compile.operators.prices import FUSED
from torchmask._compile.operators.table import ROWS

LENGTH = 1 << 17
aten = torch.ops.aten

# By default an operator gets `x`, and `y` if it takes two tensors. `i` are positions.
CALLS: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "addcdiv": lambda x, y, i: x.addcdiv(x, y),
    "polygamma": lambda x, y, i: x.polygamma(1),
    "gather": lambda x, y, i: x.gather(0, i),
    "embedding": lambda x, y, i: torch.embedding(x[:, None], i),
    "scatter_add": lambda x, y, i: x.scatter_add(0, i, y),
    "bucketize": lambda x, y, i: torch.bucketize(x, y[:256].cumsum(0) / 128),
    "searchsorted": lambda x, y, i: torch.searchsorted(y[:256].cumsum(0) / 128, x),
    "index": lambda x, y, i: x[i],
    "index_put": lambda x, y, i: x.index_put((i,), y, accumulate=True),
    "scatter": lambda x, y, i: x.scatter(0, i, y),
    "scatter_reduce": lambda x, y, i: x.scatter_reduce(0, i, y, "amax"),
    "cat": lambda x, y, i: torch.cat([x[1:], y[:1]]),
    "topk": lambda x, y, i: x.topk(8),
    "kthvalue": lambda x, y, i: x.kthvalue(LENGTH // 3),
    "rand": lambda x, y, i: x + torch.rand(LENGTH),
    "randn": lambda x, y, i: x + torch.randn(LENGTH),
    **{
        name: partial(lambda op, x, y, i: op(x, 0), getattr(torch, name))
        for name in ("cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "max", "min")
    },
}


def _plain_call(name: str) -> Callable[[Tensor, Tensor, Tensor], Any]:
    op = getattr(torch, name, None) or getattr(aten, name)
    try:
        op(torch.ones(2))
    except (RuntimeError, TypeError):
        return lambda x, y, i: op(x, y)
    return lambda x, y, i: op(x)


def _prices() -> dict[str, Any]:
    """Of the public operators that are not just fused. The others share a row with one of them."""
    found = {}
    for op, facts in ROWS.items():
        namespace, name, *_ = f"{op}.".split(".")
        price = facts.get("price", FUSED)
        price = getattr(price, "nanoseconds", price)
        is_measured = name in ("div", "pow") if callable(price) else price > FUSED
        if namespace == "aten" and not name.startswith("_") and is_measured:
            found[name] = "its own function" if callable(price) else price
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.operator_costs", description=__doc__)
    parser.add_argument("--match", default="", help="time the operators that this regex finds")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    keep_memory_warm()
    torch.set_num_threads(1)
    x, y = torch.rand(2, LENGTH, dtype=getattr(torch, arguments.dtype)) * 0.8 + 0.1
    given = x, y, torch.randperm(LENGTH)
    prices = _prices()
    for name in filter(re.compile(arguments.match).search, prices):
        torch.compiler.reset()
        run = partial(torch.compile(CALLS.get(name) or _plain_call(name)), *given)
        each = min(timeit.repeat(run, number=2, repeat=15)) / 2 / LENGTH * 1e9
        print(f"{name:24} {each:6.2f} ns, priced at {prices[name]}", flush=True)


if __name__ == "__main__":
    main()
