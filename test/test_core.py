"""The C core without torch: every CPU kernel set against the references in test/core."""

import platform
import subprocess
from pathlib import Path

import native
import pytest

from tools import toolchain

VECTOR_SETS = {"x86_64": ["avx2"], "aarch64": ["neon"]}


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    objects = native.sanitized_c_objects([*native.c_sources(), native.CPU_TARGET])
    return native.link(["gcc", *native.SANITIZE], objects, tmp_path_factory.mktemp("core") / "run")


@pytest.mark.parametrize("schedule", native.SCHEDULES)
@pytest.mark.parametrize("kernel_set", ["portable", *VECTOR_SETS.get(platform.machine(), [])])
def test_kernel_set_under_sanitizers(sanitized, kernel_set, schedule):
    if kernel_set == "avx2" and "avx2" not in Path("/proc/cpuinfo").read_text().split():
        native.unavailable("needs a processor with AVX2")
    native.assert_passes([sanitized, schedule], TORCHMASK_CPU=kernel_set)


def test_neon_under_qemu(tmp_path):
    compiler = "aarch64-linux-gnu-gcc"
    native.require(compiler, "qemu-aarch64")
    command = [compiler, "-std=c11", "-O2", "-Werror", *native.FLAGS]
    objects = native.compile_all("aarch64", command, [*native.c_sources(), native.CPU_TARGET])
    program = native.link([compiler, "-static"], objects, tmp_path / "run")
    native.assert_passes(["qemu-aarch64", program, "shuffled"], TORCHMASK_CPU="neon")


def test_no_function_keeps_large_buffers_on_the_stack():
    """A caller's thread may have only 64 KB, and Python and torch take their share."""
    native.require("gcc")
    command = ["gcc", "-std=c11", "-O1", "-Werror", "-Wstack-usage=6144", *native.FLAGS]
    assert native.compile_all("stack", command, toolchain.sources("*.c"))


def test_clang_compiles_the_core_without_warnings():
    native.require("clang")
    command = ["clang", "-std=c11", "-Werror", "-fsyntax-only", *native.FLAGS]
    sources = [*native.c_sources(), native.CPU_TARGET]
    done = subprocess.run([*command, *sources], cwd=toolchain.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
