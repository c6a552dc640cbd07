"""Importing, the bug-report command, build switches and what the distributions hold."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from support import python

import torchmask
from tools import toolchain
from tools.toolchain import ROOT
from torchmask import __main__ as report
from torchmask._library import BUILD_INFO
from torchmask._versions import IN_WORDS


@pytest.fixture
def package_copy(tmp_path):
    return Path(shutil.copytree(Path(torchmask.__file__).parent, tmp_path / "torchmask"))


def test_report_names_versions_and_kernels():
    done = python("-m", "torchmask")
    assert done.returncode == 0, done.stderr
    for expected in (torchmask.__version__, torch.__version__, torchmask.kernel_set(), "passed"):
        assert expected in done.stdout
    assert IN_WORDS in done.stdout


def test_the_distribution_has_the_packages_version():
    assert f'\nversion = "{torchmask.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_self_check_notices_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(torchmask, "where", lambda mask, a, b: a)
    assert report.main() == 1
    assert "FAILED where" in capsys.readouterr().out


def test_import_of_an_unbuilt_tree_says_how_to_build(package_copy):
    (package_copy / "_C.abi3.so").unlink()
    assert "make build" in python("-c", "import torchmask", cwd=package_copy.parent).stderr


HUGE_PAGE_PROBE = """
import torch, torchmask
out = torchmask.bool_not(torch.zeros(1 << 26, dtype=torch.bool))
middle, inside = out.data_ptr() + (1 << 25), False
for line in open("/proc/self/smaps"):
    first = line.split()[0]
    if "-" in first:
        start, end = (int(part, 16) for part in first.split("-"))
        inside = start <= middle < end
    elif inside and first == "VmFlags:":
        print("hg" in line.split())
"""


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages here"
)
@pytest.mark.parametrize(("switch", "advised"), [("1", "True"), ("0", "False")])
def test_huge_page_switch(switch, advised):
    assert python("-c", HUGE_PAGE_PROBE, TORCHMASK_HUGE_PAGES=switch).stdout.strip() == advised


@pytest.mark.parametrize(
    ("wanted", "targets"),
    [
        ("8.6 9.0a;12.0+PTX", ["sm_86", "sm_90a", "sm_120", "compute_120"]),
        ("Ampere;8.0", ["sm_80", "sm_86", "compute_86"]),
    ],
)
def test_architecture_list(monkeypatch, wanted, targets):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wanted)
    assert toolchain.Nvcc("nvcc").architectures() == targets


EVERY_CARD = ["sm_75", "sm_80", "sm_90", "compute_90"]


@pytest.mark.parametrize(
    ("cards", "in_torch", "targets"),
    [
        ([], ["sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_120", "compute_120"], EVERY_CARD),
        ([], [], EVERY_CARD),
        ([], ["sm_80", "sm_90a"], EVERY_CARD[1:]),
        ([(7, 5)], [], ["sm_75", "compute_75"]),
        ([(9, 0), (8, 6), (9, 0)], [], ["sm_86", "sm_90", "compute_90"]),
        ([(13, 0), (6, 1)], [], ["sm_120", "compute_120"]),
    ],
)
def test_default_architectures(monkeypatch, cards, in_torch, targets):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: in_torch)
    known = "sm_75 sm_80 sm_86 sm_90 sm_120 sm_100"
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: known)
    assert toolchain.Nvcc("nvcc").architectures() == targets


def test_build_switches_reject_bad_values(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_90")
    with pytest.raises(RuntimeError, match="TORCH_CUDA_ARCH_LIST has 'sm_90'"):
        toolchain.Nvcc("nvcc").architectures()
    monkeypatch.setenv("TORCHMASK_CUDA", "yes")
    with pytest.raises(RuntimeError, match="must be 0 or 1"):
        toolchain.find_nvcc()


def test_cuda_switch(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.delenv("TORCHMASK_CUDA", raising=False)
    assert toolchain.find_nvcc() is not None
    monkeypatch.setenv("TORCHMASK_CUDA", "0")
    assert toolchain.find_nvcc() is None
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setenv("TORCHMASK_CUDA", "1")
    with pytest.raises(RuntimeError, match="nvcc is neither"):
        toolchain.find_nvcc()


@pytest.mark.parametrize("cards", [0, 1])
def test_the_demo_builds_cuda_only_for_a_card(monkeypatch, capsys, cards):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setenv("TORCHMASK_CUDA", "if-gpu")
    assert (toolchain.find_nvcc() is not None) == bool(cards)
    assert ("no CUDA kernels are built" in capsys.readouterr().out) != bool(cards)


def test_switching_cuda_on_changes_the_command_of_one_file(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    without, with_cuda = map(toolchain.core_compilers, (None, toolchain.Nvcc("nvcc")))
    assert [each for each in without if without[each] != with_cuda[each]] == [
        Path("csrc/shim/host.c")
    ]


def test_the_build_had_no_warnings():
    sources = [toolchain.SHIM, *toolchain.sources("*.c")]
    sources += toolchain.sources("*.cu") if BUILD_INFO["cuda"] else []
    logs = (ROOT / toolchain.OBJECTS / f"{each}.warnings" for each in sources)
    assert "".join(log.read_text() for log in logs) == ""


def test_the_core_needs_nothing_of_torch():
    core = ROOT / "torchmask" / toolchain.CORE_NAME
    done = python("-c", f"import ctypes; ctypes.CDLL('{core}').tm_pack")
    assert done.returncode == 0, done.stderr
    assert "libtorch" not in subprocess.check_output(["ldd", core], text=True)


# A CUDA tensor without memory, which can be made where there is no GPU.
CUDA_TENSOR_PROBE = """
import torch, torchmask
print(torchmask.bool_not(torch.tensor([True, False])).tolist())
torch.cuda._lazy_init = lambda: None

class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        with torch._C._DisableTorchDispatch():
            return operator(*args)

mask = torch.Tensor._make_wrapper_subclass(Hollow, [4], dtype=torch.bool, device="cuda:0")
torchmask.bool_not(mask)
"""


# Only shim/host.c differs without CUDA, so any other object of the real build can be reused.
REUSING_COMPILER = """#!/bin/sh
source= target= previous=
for argument; do
  case $previous in -c) source=csrc/${{argument#*csrc/}} ;; -o) target=$argument ;; esac
  previous=$argument
done
built={objects}/$source
[ "$source" != csrc/shim/host.c ] && [ -f $built.o ] && exec cp $built.o $built.d "${{target%/*}}"
exec {compiler} "$@"
"""


def copy_the_sources(target):
    for folder in ("csrc", "tools", "torchmask"):
        shutil.copytree(ROOT / folder, target / folder, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, target)


def test_a_shim_that_does_not_compile_ends_with_the_first_error(tmp_path):
    copy_the_sources(tmp_path)
    (tmp_path / toolchain.SHIM).write_text("int a = gone_from_torch;\nint b = so_is_this;\n")
    as_pip_does = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = python("-c", as_pip_does, cwd=tmp_path, TORCHMASK_CUDA="0", MAX_JOBS="1")
    *_, first_error, advice = done.stderr.splitlines()
    assert "gone_from_torch" in first_error and IN_WORDS in advice
    assert done.returncode == 1 and "Traceback" not in done.stderr


def test_a_build_without_cuda_runs_and_says_how_to_add_it(tmp_path):
    copy_the_sources(tmp_path)
    switched = [
        each for each in toolchain.sources("*.*") if "WITH_CUDA" in (ROOT / each).read_text()
    ]
    assert switched == [Path("csrc/shim/host.c")]
    variables = {"TORCHMASK_CUDA": "0"}
    for variable, compiler in (("CC", "gcc"), ("CXX", "g++")):
        script = tmp_path / f"reusing-{compiler}"
        script.write_text(
            REUSING_COMPILER.format(objects=ROOT / toolchain.OBJECTS, compiler=compiler)
        )
        script.chmod(0o755)
        variables[variable] = str(script)
    built = python("setup.py", "build_ext", "--inplace", cwd=tmp_path, **variables)
    assert built.returncode == 0, built.stderr
    assert "torchmask._compile" in (tmp_path / "torchmask.egg-info/entry_points.txt").read_text()
    done = python("-c", CUDA_TENSOR_PROBE, cwd=tmp_path)
    assert done.stdout == "[False, True]\n", done.stderr
    assert "bool_not: torchmask was built without CUDA" in done.stderr
    assert "TORCHMASK_CUDA=1 pip install" in done.stderr


def test_it_is_imported_after_every_module_that_it_waits_for():
    code = "import torchmask; print(*torchmask._compat.hooks._waiting, sep=', ')"
    awaited = python("-c", code).stdout.strip()
    assert "torch.distributed.tensor" in awaited
    done = python("-c", f"import {awaited}\n{code}")
    assert (done.returncode, done.stdout) == (0, "\n"), done.stderr


def test_the_checkout_is_importable_from_anywhere(tmp_path):
    if Path(sys.prefix) != ROOT / ".venv":
        pytest.skip("this is not the environment that make sets up")
    code = "import torch; print(torch.compile(abs, backend='torchmask')); import torchmask, bench"
    done = python("-I", "-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_sdist_has_every_source_and_no_emulator(tmp_path):
    done = python("setup.py", "egg_info", "-e", str(tmp_path), "sdist", "-d", str(tmp_path))
    assert done.returncode == 0, done.stderr
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    needed = {str(path) for path in toolchain.sources("*.*")}
    assert needed | {"tools/toolchain.py", "torchmask/py.typed", "LICENSE"} <= names
    assert not [name for name in names if name.startswith("test") or name.endswith(".so")]
    assert (tmp_path / "torchmask.egg-info/requires.txt").read_text() == "torch>=2.11\nninja\n"
