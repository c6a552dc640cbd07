"""Builds and runs the torch-free harness in test/core."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock
from support import python

from tools import toolchain
from tools.toolchain import ROOT

SCHEDULES = ["ascending", "descending", "shuffled"]
FLAGS = ["-ffp-contract=off", "-Wall", "-Wextra", "-Icsrc"]
SANITIZE = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Compiles CUDA sources for the emulator. Kernels read memory through vector types.
EMULATE = [
    *["g++", "-std=c++17", *FLAGS, "-Werror", "-Wno-unknown-pragmas", "-fno-strict-aliasing"],
    *["-xc++", "-include", "test/cuda/simt/simt.h", "-Itest/cuda/simt", "-Icsrc/cuda"],
]
CPU_TARGET = Path("test/core/cpu_target.c")


def unavailable(reason):
    """Skips the test, except in CI, where a skip would hide a loss of coverage."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            unavailable(f"needs {program}")


def core_sources():
    return [source for source in toolchain.sources("*.c") if "shim" not in source.parts]


def c_sources():
    """The C core and the harness, without a target."""
    harness = {path.relative_to(ROOT) for path in (ROOT / "test/core").glob("*.c")}
    return [*core_sources(), *sorted(harness - {CPU_TARGET})]


def compile_all(build_name, command, sources):
    """Objects stay under build/, so a second run compiles only what has changed."""
    folder = ROOT / "build" / "harness" / build_name
    with FileLock(folder / "lock"):  # test files on different workers share objects
        return toolchain.compile_objects(dict.fromkeys(sources, command), folder)


def real_objects(sources):
    """Those that `make build` left."""
    return [ROOT / toolchain.OBJECTS / f"{source}.o" for source in sources]


def sanitized_c_objects(sources):
    require("gcc")
    return compile_all("sanitized", ["gcc", "-std=c11", *FLAGS, *SANITIZE], sources)


def link(command, objects, program):
    subprocess.run([*command, *objects, "-lm", "-o", program], check=True)
    return program


def run(command, **environment):
    # The harness frees what it allocates, and LeakSanitizer fails where ptrace is forbidden.
    variables = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0", **environment}
    return subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def assert_passes(command, **environment):
    done = run(command, **environment)
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith("passed target\n"), done.stdout  # the last suite


@functools.cache
def kernel_sets():
    """The sets that this processor runs, fastest first, as a wrong name's error lists them."""
    code = "import torchmask; torchmask.kernel_set()"
    refusal = python("-c", code, TORCHMASK_CPU="none").stderr.strip().splitlines()[-1]
    return refusal.partition(" runs ")[2].split(" or ")
