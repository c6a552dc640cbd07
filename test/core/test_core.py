"""The C core without torch: every CPU kernel set against the references in test/core."""

import re
import subprocess
from pathlib import Path

import native
import pytest

from tools import toolchain

EMULATE_AVX512 = [
    *["gcc", "-std=c11", *native.FLAGS, *native.SANITIZE, "-Wno-psabi"],
    *["-march=haswell", "-include", "test/core/emulated_avx512.h"],
]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    objects = native.sanitized_c_objects([*native.c_sources(), native.CPU_TARGET])
    return native.link(["gcc", *native.SANITIZE], objects, tmp_path_factory.mktemp("core") / "run")


def test_each_kernel_set_and_each_schedule_under_sanitizers(sanitized):
    """A schedule orders tasks, and a set works within one, so they need not meet in every pair."""
    names, schedules = native.kernel_sets(), native.SCHEDULES
    assert "portable" in names
    for i in range(max(len(names), len(schedules))):
        schedule = schedules[-1 - i % len(schedules)]
        native.assert_passes([sanitized, schedule], TORCHMASK_CPU=names[i % len(names)])


def test_stores_past_the_caches_under_sanitizers(sanitized):
    done = native.run(
        [sanitized, "shuffled", "where", "masked_scatter", "gradients"], TORCHMASK_STREAM_MB="0"
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", ["avx512", "avx512_vbmi2"])
def test_avx512_emulated(name, tmp_path):
    if name in native.kernel_sets():
        pytest.skip("this processor runs it itself")
    if "avx2" not in native.kernel_sets():
        pytest.skip("the emulation needs AVX2")
    if not Path("/usr/include/simde").exists():
        native.unavailable("needs SIMDe")
    sources = [*native.c_sources(), native.CPU_TARGET]
    emulated = [each for each in sources if each.stem.startswith(("avx512", "dispatch"))]
    objects = native.compile_all("avx512", EMULATE_AVX512, emulated)
    objects += native.sanitized_c_objects([each for each in sources if each not in emulated])
    program = native.link(["gcc", *native.SANITIZE], objects, tmp_path / "run")
    # The second set inherits all but selections from the first.
    suites = ["masked_select", "pack", "mask_indices", "masked_scatter", "unpack", "target"]
    own = suites if name == "avx512_vbmi2" else []
    native.assert_passes([program, "shuffled", *own], TORCHMASK_CPU=name)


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
    command = ["gcc", "-std=c11", "-O1", "-Werror=stack-usage=6144", *native.FLAGS]
    assert native.compile_all("stack", command, native.core_sources())


def test_nothing_below_the_entry_points_calls_them():
    def symbols(path, which):
        listed = subprocess.check_output(["nm", "--extern-only", which, path], text=True)
        return {line.split()[-1] for line in listed.splitlines()}

    objects = native.sanitized_c_objects(native.core_sources())
    layers = ["/csrc/ops.c", "/csrc/plan/(?!layout)", "/csrc/cpu/"]
    for depth, layer in enumerate(layers):
        own = [path for path in objects if re.search(layer, path)]
        defined = {name for path in own for name in symbols(path, "--defined-only")}
        assert any(name.startswith("tm_") for name in defined)
        for path in objects:
            if not re.search("|".join(layers[: depth + 1]), path):
                assert not symbols(path, "--undefined-only") & defined, path


def test_clang_compiles_the_core_without_warnings():
    native.require("clang")
    command = ["clang", "-std=c11", "-Werror", "-fsyntax-only", *native.FLAGS]
    sources = [*native.c_sources(), native.CPU_TARGET]
    done = subprocess.run([*command, *sources], cwd=toolchain.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
