"""Runs the tests that a version of torch or Python could break, on each version that is listed.

uv makes the environments, and finds or fetches their Pythons. Each imports torchmask from the
clone, and so builds its shim as it does for a user who has changed torch.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from tools.toolchain import ROOT, VERSIONS

README = "test/package/test_snippets.py::test_the_first_example_prints_nothing_else"
# The newest torch has no TorchScript, so only these runs test it.
ALWAYS = [README, "test/compat", "test/branches", "test/integration/test_tracing.py"]
SLICE = [*ALWAYS, "test/compile/test_python_on_counts.py", "test/ops/test_normalize_module.py"]
WHOLE = [*ALWAYS, "test/compile", "test/ops"]
PYTEST = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
QUICK = ["-m", "not cuda and not slow", "--hypothesis-profile=brief"]
SHOW_VERSIONS = (
    "import platform, torch, torchmask; print(torch.__version__, platform.python_version())"
)


def environment_for(torch: str, python: str) -> Path:
    """Returns its interpreter."""
    folder, uv = ROOT / f".venv-{torch}", [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", python, folder], check=True)
    packages = [f"torch=={torch}.*", "-r", str(ROOT / "requirements/versions.txt")]
    install = [*uv, "pip", "install", "--compile-bytecode", "--python", str(folder)]
    subprocess.run([*install, *packages], check=True)
    return folder / "bin/python"


def row_for(torch: str, python: str, tests: list[str]) -> tuple[list[object], bool]:
    """A row of the table, and whether all passed."""
    start = time.monotonic()
    interpreter = environment_for(torch, python)
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    shown = subprocess.check_output([interpreter, "-c", SHOW_VERSIONS], env=variables, text=True)
    report = interpreter.parents[1] / "report.xml"
    command = [str(interpreter), *PYTEST, *QUICK, f"--junitxml={report}", *tests]
    status = subprocess.run(command, cwd=ROOT, env=variables).returncode
    counts = ElementTree.parse(report).getroot()[0].attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    minutes = f"{(time.monotonic() - start) / 60:.0f}"
    passed = int(counts["tests"]) - failed - skipped
    return [*shown.split(), passed, skipped, failed, minutes], status == 0


def main() -> int:
    tested = VERSIONS["TESTED"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", default=tested, help="minor versions, listed or not")
    parser.add_argument("--python", help="a version or a path, in place of the listed one")
    parser.add_argument("--slice", action="store_true", help="only the tests that CI runs")
    options = parser.parse_args()
    rows: list[list[object]] = [["torch", "Python", "Passed", "Skipped", "Failed", "Minutes"]]
    rows.append(["---"] * len(rows[0]))
    has_failed = False
    for torch in options.torch:
        python = options.python or tested.get(torch, sys.executable)
        print(f"torch {torch} on Python {python}", flush=True)
        try:
            row, has_passed = row_for(torch, python, SLICE if options.slice else WHOLE)
        except (subprocess.CalledProcessError, FileNotFoundError):
            row, has_passed = [torch, python, "", "", "did not run", ""], False
        rows.append(row)
        has_failed |= not has_passed
    print("", *(f"| {' | '.join(map(str, row))} |" for row in rows), sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
