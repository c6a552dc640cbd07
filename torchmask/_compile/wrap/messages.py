"""Issues the warnings and log messages that were held back, so that they broke no graph."""

import functools
from collections.abc import Callable
from typing import Any

from torchmask._compile.ir.program import Program


def issue_messages(program: Program, compiled: Callable[..., Any]) -> Callable[..., Any]:
    messages = program.messages
    if not messages:
        return compiled

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        finally:  # a message may explain the error
            for issue in messages:
                issue()

    return run
