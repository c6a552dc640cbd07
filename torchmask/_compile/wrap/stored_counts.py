"""Has a compiled graph say which of its results stand for numbers, for a later call to read."""

import functools
from collections.abc import Callable
from typing import Any

from torchmask._compile.ir.program import Program
from torchmask._types import STANDS_FOR_A_NUMBER


def mark_numbers(program: Program, compiled: Callable[..., Any]) -> Callable[..., Any]:
    places = program.stored_counts
    if not places or program.options.exports:
        return compiled

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        results = list(compiled(*inputs))
        for place in places:
            results[place] = results[place].clone()  # a CUDA graph would use its memory again
            setattr(results[place], STANDS_FOR_A_NUMBER, True)
        return results

    return run
