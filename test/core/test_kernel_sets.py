"""TORCHMASK_CPU is read once, so each choice gets a process of its own."""

import os
import platform
import re

import native
import pytest
import torch
from support import python
from thinning import IN_FULL

import torchmask
from tools.toolchain import ROOT

KERNEL_TOPICS = ["selection", "blend", "bool", "reduce", "normalize", "layouts", "masks"]
KERNEL_TOPICS += ["statistics", "samples"]
SETS = re.findall(r"tm_kernel_set tm_(.+);", (ROOT / "csrc/cpu/isa/sets.h").read_text())[0]
SETS = SETS.split(", tm_")


@pytest.mark.skipif("TORCHMASK_CPU" in os.environ, reason="a kernel set is forced")
def test_the_default_is_the_best_that_the_cpu_runs():
    if platform.machine() in ("aarch64", "arm64"):
        assert torchmask.kernel_set() == "neon"
    elif torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert torchmask.kernel_set() == native.kernel_sets()[0]
        assert "avx2" in native.kernel_sets()
    else:
        pytest.skip("torch itself uses no vector instructions here")


@pytest.mark.parametrize("name", SETS)
def test_every_other_set_that_runs_here_passes_too(name):
    if name not in set(native.kernel_sets()) - {torchmask.kernel_set()}:
        pytest.skip("it is this process's own, or test_core.py emulates it")
    code = """
import os, sys, pytest, torchmask
assert torchmask.kernel_set() == os.environ["TORCHMASK_CPU"]
sys.exit(pytest.main(["-q", "-x", "-m", "not cuda", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""
    files = [f"test/ops/test_{topic}.py" for topic in KERNEL_TOPICS]
    options = [] if IN_FULL else ["--hypothesis-profile=brief"]
    done = python("-c", code, *files, *options, TORCHMASK_CPU=name)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_unknown_name_is_an_error():
    code = "import torch, torchmask; torchmask.bool_not(torch.ones(9).bool())"
    done = python("-c", code, TORCHMASK_CPU="mmx")
    assert done.returncode == 1
    message = done.stderr.strip().splitlines()[-1]
    assert all(part in message for part in ("RuntimeError", "TORCHMASK_CPU", "mmx", "portable"))


@pytest.mark.parametrize("given", ["many", "-1", "32MB"])
def test_a_threshold_that_is_no_number_is_an_error(given):
    code = "import torch, torchmask; torchmask.bool_not(torch.ones(9).bool())"
    done = python("-c", code, TORCHMASK_STREAM_MB=given)
    assert f'RuntimeError: bool_not: TORCHMASK_STREAM_MB is "{given}"' in done.stderr


def test_stores_past_the_caches_reach_other_threads():
    code = """
import torch, torchmask
torch.set_num_threads(2)
x, y = torch.randn(2, 1200, 1001)[:, 1:]
for shape in (x.shape, (1199, 1), (1001,)):
    for density in (0.001, 0.02, 0.5, 0.98):
        mask = torch.rand(shape) < density
        assert torch.equal(torchmask.where(mask, x, y), torch.where(mask, x, y))
        assert torch.equal(torchmask.masked_fill(x, mask, 3), x.masked_fill(mask, 3))
"""
    done = python("-c", code, TORCHMASK_STREAM_MB="1")
    assert done.returncode == 0, done.stderr
