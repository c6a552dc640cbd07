"""A pytest plugin that prints each failure at once, so that a run that is killed loses none."""

import os
from typing import Any


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        # What a kernel prints, such as the message of its assert, is in the captured output.
        parts = f"FAILED {report.nodeid}", report.longreprtext, report.capstdout, report.capstderr
        print("", *filter(None, parts), sep="\n", flush=True)
