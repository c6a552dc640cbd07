"""Under another torch than it was built for, the package builds its shim again on import.

`make check-install` does this with a real change of torch, and with nothing reused.
"""

import json
import shutil
from pathlib import Path

import native
import pytest
import torch
from support import python

import torchmask
from tools import toolchain
from torchmask._library import loading
from torchmask._versions import IN_WORDS

NOTICE = f"torchmask: building its shim for torch {torch.__version__}"
# Reads the sources, to show that none is missing, but takes the object from the real build.
COMPILER = """#!/bin/sh
for argument; do target=$argument; done
case "$*" in *" -c "*) ;; *) exec g++ "$@" ;; esac
[ -n "$GROUP_TO_KILL" ] && kill -KILL "-$GROUP_TO_KILL" 0
echo compiled >> "{log}"
g++ -E "$@" && cp {object} "$target"
"""
USE = "import torchmask; print(torchmask.bool_not(torch.tensor([True])).item(), flush=True)"
RANKS = f"""
import os, torch
for rank in range(8):
    if os.fork() == 0:
        {USE}
        os._exit(0)
for rank in range(8):
    os.wait()
"""


@pytest.fixture
def site(tmp_path):
    """Holds a copy of the package that was built for another torch."""
    package = shutil.copytree(Path(torchmask.__file__).parent, tmp_path / "a site/torchmask")
    record = package / "_build_info.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"torch": "2.1.0"}))
    return package.parent


@pytest.fixture
def run(site, tmp_path):
    compiler = tmp_path / "reusing-g++"
    (real,) = native.real_objects([toolchain.SHIM])
    compiler.write_text(COMPILER.format(log=tmp_path / "log", object=real))
    compiler.chmod(0o755)
    usual = {
        "CXX": str(compiler),
        "PATH": "/usr/bin:/bin",  # without the venv's ninja
        "PYTHONDONTWRITEBYTECODE": "1",
        "TORCH_EXTENSIONS_DIR": str(tmp_path / "a cache"),
    }

    def run(code=f"import torch; {USE}", **variables):
        return python("-c", code, cwd=site, **usual | variables)

    return run


def test_after_a_killed_build_eight_ranks_build_once(run, site, tmp_path):
    files = {path: path.stat().st_mtime for path in site.rglob("*")}
    doomed = "import os, torch; os.setsid(); os.environ['GROUP_TO_KILL'] = str(os.getpid())"
    killed = run(f"{doomed}; {USE}")
    assert (killed.returncode, killed.stdout) == (-9, ""), killed.stderr

    ranks = run(RANKS)
    assert ranks.stdout.count("False") == 8, ranks.stderr
    (notice,) = ranks.stderr.splitlines()
    assert notice.startswith(NOTICE)
    assert (tmp_path / "log").read_text() == "compiled\n"
    (folder,) = (tmp_path / "a cache/torchmask").iterdir()
    assert {each.name for each in folder.iterdir()} == {"_C.so", "lock"}
    assert files == {path: path.stat().st_mtime for path in site.rglob("*")}

    accelerated = "with torchmask.accelerate() as a: torch.ones(9999)[torch.rand(9999) < 0.5]"
    later = run(f"import torch; {USE}\n{accelerated}\nprint(a.served.total())", CXX="none")
    assert (later.stdout, later.stderr) == ("False\n1\n", "")


def test_without_a_compiler_the_error_says_what_to_install(run):
    error = run(CXX="none").stderr.splitlines()[-1]
    assert error.startswith("ImportError") and "called `none`. Install g++" in error


def test_a_matching_shim_that_does_not_load_is_built_again(run, site):
    shutil.copy(loading.PACKAGE / "_build_info.json", site / "torchmask")
    assert run(CXX="none").stdout == "False\n"
    (site / "torchmask/_C.abi3.so").write_text("no library")
    assert "must build its C++ shim once" in run(CXX="none").stderr


def test_a_failed_build_shows_the_cause_and_leaves_no_shim(run, site, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/UnifiedSource.cpp").write_text("#error no such function in this torch")
    shutil.make_archive(site / "torchmask/_shim_sources", "zip", tmp_path / "empty")
    error = run().stderr
    assert "ImportError: torchmask could not build its shim" in error
    *_, first_error, advice = error.splitlines()
    assert "no such function in this torch" in first_error and IN_WORDS in advice
    assert [each.name for each in tmp_path.glob("a cache/torchmask/*/*")] == ["lock"]


def test_a_cache_that_cannot_be_written_names_the_switch(run):
    error = run(TORCH_EXTENSIONS_DIR="/dev/null/cache").stderr.splitlines()[-1]
    assert error.startswith("ImportError") and "TORCH_EXTENSIONS_DIR" in error


def test_a_torch_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, but found 2\.9\.1"):
        loading.load()


@pytest.mark.parametrize(
    ("built", "installed", "suits"),
    [
        ("2.14.0+cpu", "2.14.1+cu130", True),
        ("2.14.1", "2.13.1", False),
        ("2.15.0.dev20261201", "2.15.0.dev20261202", False),
        ("2.14.0", "2.14.0a0+git1234567", False),
    ],
)
def test_which_versions_share_a_shim(built, installed, suits):
    assert (loading.abi_of(built) == loading.abi_of(installed)) == suits
