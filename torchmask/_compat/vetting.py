"""On a version that is not tested, turns off each feature whose probes do not pass.

The probes run in another process, where they neither disturb the program nor are disturbed by it.
"""

import contextlib
import functools
import json
import platform
import subprocess
import sys
import sysconfig
import tempfile
import warnings

import torch

from torchmask._compat import features
from torchmask._compat.features import Feature
from torchmask._library import cache, source_digest
from torchmask._library.loading import abi_of
from torchmask._versions import IN_WORDS, TESTED

_LONGEST_WAIT = 300  # seconds; only a hang gets there
# Collecting garbage, at the end too, and a pool of compilers would add a third to the time.
_PROGRAM = """
import gc, os, runpy
gc.disable()
runpy.run_module("torchmask._compat.probes", run_name="__main__")
os._exit(0)
"""
_SETTINGS = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_KEPT_SETTINGS = ("TORCH_EXTENSIONS_DIR",)
_CHANGING_A_PROBE = ("TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "PYTHONWARNINGS", "PYTHONOPTIMIZE")

is_pending = True


def _python() -> str:
    is_free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    return ".".join(platform.python_version_tuple()[:2]) + "t" * is_free_threaded


def is_tested() -> bool:
    return abi_of(torch.__version__) in TESTED and _python() in TESTED.values()


def _run_probes() -> dict[str, str]:
    given = cache.environment_of_a_child()
    environment = {
        name: value
        for name, value in given.items()
        if name in _KEPT_SETTINGS or not name.startswith(_CHANGING_A_PROBE)
    }
    with tempfile.TemporaryDirectory() as scratch:
        output = subprocess.check_output(
            [sys.executable, "-c", _PROGRAM],
            cwd=scratch,
            env=environment | _SETTINGS | {"TORCHINDUCTOR_CACHE_DIR": scratch},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_LONGEST_WAIT,
        )
    return json.loads(output.strip().rpartition(b"\n")[2])


@functools.cache
def failures() -> dict[str, str]:
    """By the name of each feature that has one, the probe that failed and its error."""
    record = cache.folder_for(source_digest() + _python()) / "probes.json"
    with contextlib.ExitStack() as lock:
        with contextlib.suppress(OSError):  # where nothing can be written, each process asks anew
            lock.enter_context(cache.locked(record.parent))
        with contextlib.suppress(OSError, ValueError):
            return json.loads(record.read_text())
        try:
            found = _run_probes()
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            # It may have been killed for want of memory, so the next process tries again.
            return {Feature.FIXED_SHAPES.name: f"the probes did not finish: {error}"}
        with contextlib.suppress(OSError):
            record.write_text(json.dumps(found))
        return found


def vet_once() -> None:
    global is_pending
    if not is_pending or is_tested():
        return
    features.turn_off(Feature[name] for name in failures())
    is_pending = False
    warnings.warn(
        f"torchmask is untested on torch {torch.__version__} with Python {_python()} (tested: "
        f"{IN_WORDS}), so it has probed its hooks. Features that are off: "
        f"{features.describe_those_off()}.",
        RuntimeWarning,
        stacklevel=2,
    )
