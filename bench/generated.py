"""The compiler's generated programs at 100K elements, under torchmask.compile and torch.compile.

It tries the cost model on code that nobody chose. Nearly all of its half hour goes on compiling.
"""

import argparse
import importlib
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bench.compiled import COMPILERS
from bench.measure import OURS, STOCK, Case, keep_memory_warm, measure
from tools.toolchain import ROOT

ROWS, SHARES, LEAST = 33_334, (0.02, 0.1, 0.5), 0.95


def _arguments(share: float, dtype: torch.dtype) -> list[Tensor]:
    x, y = torch.randn(2, ROWS, 3, dtype=dtype)
    m, k, e = (torch.rand(shape) < share for shape in (ROWS, ROWS, (ROWS, 3)))
    return [x, y, torch.randn(3, 3, dtype=dtype), torch.randint(ROWS, (ROWS,)), m, k, e]


def _step(program: Any, given: list[Tensor], trains: bool) -> Callable[[], list[Tensor]]:
    leaves = [each.clone().requires_grad_(trains) for each in given[:3]]

    def step() -> list[Tensor]:
        results = program(*(each.clone() for each in (*leaves, *given[3:])))  # it may write to them
        results = results if isinstance(results, tuple) else [results]
        if outputs := [each.sum() for each in results if each.requires_grad]:
            torch.autograd.grad(outputs, leaves, allow_unused=True)
        return []  # the tests compare these programs' results

    return step


def _programs(first: int) -> Iterator[tuple[int, Callable[[], Any], list[list[Tensor]], bool]]:
    """Those that run in eager mode. A product of all pairs of rows would not fit in memory."""
    sys.path.append(str(ROOT / "test/helpers"))
    programs = importlib.import_module("programs")
    for seed in itertools.count(first):
        torch.manual_seed(seed)
        source, trains = programs.source_of(seed), seed % 3 > 0
        dtype = torch.float64 if seed % 2 else torch.float32
        calls = [_arguments(share, dtype) for share in SHARES]
        if ".t()) @" in source:
            continue
        try:
            for given in calls:
                _step(programs.function_of(source), given, trains)()
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue
        yield seed, lambda source=source: programs.function_of(source), calls, trains  # type: ignore[misc]


def _ratios(make: Callable[[], Any], calls: list[list[Tensor]], trains: bool) -> list[float]:
    torch.compiler.reset()
    compiled = {name: compiler(make()) for name, compiler in COMPILERS.items()}
    cases = [
        Case("", {name: _step(own, given, trains) for name, own in compiled.items()})
        for given in calls
    ]
    try:
        for case in cases:
            case.contenders[STOCK]()
    except RuntimeError:  # torch.compile cannot run it, so there is nothing to compare with
        return []
    for case in cases:  # dynamo compiles again once a size has changed
        case.contenders[OURS]()
    return [measure(case, rounds=21)[STOCK].ratio for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.generated", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    keep_memory_warm()
    found: list[list[float]] = []
    for seed, *program in _programs(arguments.first):
        if ratios := _ratios(*program):  # type: ignore[arg-type]
            found.append(ratios)
            print(f"seed {seed}:", *(f"{each:.2f}" for each in ratios), flush=True)
        if len(found) == arguments.count:
            break
    for share, column in zip(SHARES, zip(*found, strict=True), strict=True):
        under = sum(each < LEAST for each in column)
        middle = statistics.median(column)
        print(f"{share:.0%}: worst {min(column):.2f}, median {middle:.2f}, {under} under {LEAST}")


if __name__ == "__main__":
    main()
