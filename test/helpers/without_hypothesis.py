"""Where Hypothesis is missing, skips the tests that it drives, and lets the others run."""

import functools
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest

REASON = "needs Hypothesis"


def _given(*_, **__):
    def skipped(test):
        # The mark comes before any search for fixtures, and the call serves a nested test.
        return pytest.mark.skip(REASON)(functools.wraps(test)(lambda: pytest.skip(REASON)))

    return skipped


def install():
    settings = MagicMock(return_value=MagicMock(max_examples=0, side_effect=lambda test: test))
    spec = ModuleSpec("hypothesis", None)
    sys.modules["hypothesis"] = MagicMock(__spec__=spec, given=_given, settings=settings)
