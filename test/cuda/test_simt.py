"""The CUDA sources without a GPU: run on the emulator in test/cuda/simt, and compiled by nvcc."""

import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import native
import pytest
from thinning import IN_FULL

from tools import toolchain
from tools.toolchain import ROOT
from torchmask._library import BUILD_INFO

EMULATE = [*native.EMULATE, *native.SANITIZE, "--param=asan-stack=0"]  # an assert abandons stacks
EMULATOR = [Path("test/cuda/simt/simt.cpp"), Path("test/cuda/simt/target.cpp")]


@pytest.fixture(scope="module")
def objects():
    if platform.machine() != "x86_64":
        pytest.skip("the emulator's fibers are written for x86-64")
    native.require("g++")
    emulated = native.compile_all("simt", EMULATE, [*toolchain.sources("*.cu"), *EMULATOR])
    return [*emulated, *native.sanitized_c_objects(native.c_sources())]


@pytest.mark.parametrize("schedule", native.SCHEDULES)
def test_kernels_under_sanitizers(objects, schedule, tmp_path):
    program = native.link(["g++", *native.SANITIZE], objects, tmp_path / "run")
    native.assert_passes([program, schedule], **{} if IN_FULL else {"HARNESS_SHARES_CASES": "1"})


@pytest.mark.parametrize(
    ("name", "right", "wrong", "symptom"),
    [
        pytest.param("scan.cu", "__syncthreads();", "", "FAILED|ERROR", id="no block barrier"),
        pytest.param("compress.cu", "__syncwarp();", "", "FAILED", id="no warp barrier"),
        pytest.param(
            "compress.cu",
            "misalignment(to, VEC_BYTES) == 0",
            "true",
            "misaligned address",
            id="misaligned vector",
        ),
    ],
)
def test_emulator_notices_a_planted_fault(objects, tmp_path, name, right, wrong, symptom):
    source = (ROOT / "csrc/cuda" / name).read_text()
    assert right in source
    (tmp_path / name).write_text(source.replace(right, wrong, 1))
    faulty = tmp_path / "faulty.o"
    subprocess.run([*EMULATE, "-O0", "-c", tmp_path / name, "-o", faulty], cwd=ROOT, check=True)
    others = [path for path in objects if not path.endswith(f"/{name}.o")]
    program = native.link(["g++", *native.SANITIZE], [faulty, *others], tmp_path / "run")

    done = native.run([program, "shuffled", "pack"])
    assert done.returncode != 0
    assert re.search(symptom, done.stdout), done.stdout


@pytest.fixture(scope="module")
def nvcc():
    return toolchain.find_nvcc() or native.unavailable("needs nvcc")


@pytest.fixture(scope="module")
def ptx_files(nvcc):
    """By the name of the source: what the build kept if it suits an H100, or else made for one."""
    sources = toolchain.sources("*.cu")
    numbers = {target.partition("_")[2] for target in BUILD_INFO["cuda_architectures"]}
    suitable = numbers & {"75", "80", "86", "89", "90"}
    if suitable and not IN_FULL:
        suffix = f".compute_{max(suitable)}.ptx" if len(numbers) > 1 else ".ptx"
        return {each.name: ROOT / toolchain.OBJECTS / each.with_suffix(suffix) for each in sources}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
        command = [*nvcc.command(), "--Werror=all-warnings", "--ptx"]
    made = native.compile_all("ptx", command, sources)
    return {source.name: Path(path) for source, path in zip(sources, made, strict=True)}


def test_no_kernel_keeps_data_in_local_memory_on_an_h100(nvcc, ptx_files, tmp_path):
    def assemble(name):
        ptx = shutil.copy(ptx_files[name], tmp_path / f"{name}.ptx")
        command = [nvcc.path, "-arch=sm_90", "-Xptxas=-v", "--Werror=all-warnings", "--cubin", ptx]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    with ThreadPoolExecutor(toolchain.jobs()) as pool:
        report = "".join(pool.map(assemble, ptx_files))
    functions = re.findall(
        r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", report
    )
    assert len(functions) >= report.count("Compiling entry function") > 0
    for name, stack, spilled in functions:
        assert int(spilled) == 0, name
        prints = "_groups" in name or "check_" in name  # printf's arguments are on the stack
        assert int(stack) <= (40 if prints else 0), name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scan.cu", "a uint8 mask may hold only 0 and 1"),
        ("scan.cu", "mask selects more than is on offer"),
        ("scan.cu", "check is exact"),
        ("samples.cu", "mask selects more than is on offer"),
        ("normalize.cu", "std is zero"),
    ],
)
def test_asserts_survive_ndebug(ptx_files, name, message):
    ptx = ptx_files[name].read_text()
    assert re.search(r"call[.\w]*\s+__assertfail", ptx)
    assert ", ".join(map(str, message.encode())) in ptx


def test_normalize_rounds_every_step(ptx_files):
    ptx = ptx_files["normalize.cu"].read_text()
    arithmetic = set(re.findall(r"\b(?:add|sub|mul|div|fma|mad|rcp)[.\w]*\.f(?:32|64)\b", ptx))
    # ptxas never fuses an instruction that names its rounding.
    assert arithmetic >= {f"{op}.rn.f{bits}" for op in ("mul", "sub", "div") for bits in (32, 64)}
    assert not {op for op in arithmetic if op.startswith(("fma", "mad", "rcp"))}
    assert all(".rn." in op for op in arithmetic if op.startswith(("mul", "sub", "div")))


def test_no_kernel_uses_atomics(ptx_files):
    for name, path in ptx_files.items():
        assert not re.search(r"\s(atom|red)\.", path.read_text()), name
