"""TORCHMASK_CPU is read once, so each choice gets a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchmask

TESTS = Path(__file__).parent
KERNEL_TOPICS = ["selection", "blend", "bool", "reduce", "normalize", "layouts", "masks"]


def python(code, kernel_set, *args):
    return subprocess.run(
        [sys.executable, "-c", code, *args],
        env={**os.environ, "TORCHMASK_CPU": kernel_set},
        cwd=TESTS.parent,
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif("TORCHMASK_CPU" in os.environ, reason="a kernel set is forced")
def test_the_default_is_the_best_that_the_cpu_runs():
    if platform.machine() in ("aarch64", "arm64"):
        assert torchmask.kernel_set() == "neon"
    elif torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert torchmask.kernel_set() == "avx2"
    else:
        pytest.skip("torch itself uses no vector instructions here")


def test_the_portable_kernels_pass_too():
    if torchmask.kernel_set() == "portable":
        pytest.skip("this process tests them")
    code = """
import sys, pytest, torchmask
assert torchmask.kernel_set() == "portable"
sys.exit(pytest.main(["-q", "-x", "-m", "not cuda", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""
    done = python(code, "portable", *(TESTS / f"test_{topic}.py" for topic in KERNEL_TOPICS))
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_unknown_name_is_an_error():
    done = python("import torch, torchmask; torchmask.bool_not(torch.ones(9).bool())", "mmx")
    assert done.returncode == 1
    message = done.stderr.strip().splitlines()[-1]
    assert all(part in message for part in ("RuntimeError", "TORCHMASK_CPU", "mmx", "portable"))
