"""Runs ruff, mypy, clang-format and clang-tidy. With --compile-commands, only writes that file."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import toolchain
from tools.toolchain import ROOT

# Of the stand-in, which defines what CUDA's headers declare.
RUNTIME = ("device.cpp", "streams.cpp")


def native_files(*suffixes: str) -> list[Path]:
    found = (path for folder in ("csrc", "test", "bench") for path in (ROOT / folder).rglob("*"))
    return sorted(path.relative_to(ROOT) for path in found if path.suffix in suffixes)


def compile_command(source: Path) -> list[str]:
    if source.suffix == ".c":
        return ["cc", *toolchain.C_FLAGS, "-Icsrc", "-DTORCHMASK_WITH_CUDA"]
    if source.suffix == ".cpp" and source.parts[:2] != ("test", "cuda"):
        return toolchain.shim_compiler()
    if source.name in RUNTIME and (nvcc := toolchain.find_nvcc()):
        return ["c++", "-std=c++17", "-Wall", "-Wextra", *nvcc.include_flags()]
    # CUDA is read as the host C++ that the emulator makes of it, which needs no toolkit.
    emulated = ["-xc++", "-include", "test/cuda/simt/simt.h"] if source.suffix == ".cu" else []
    return ["c++", "-std=c++17", "-Wall", "-Wextra", "-Icsrc", "-Itest/cuda/simt", *emulated]


def write_compile_commands() -> list[Path]:
    # The CUB benchmark needs the real compiler, and Highway's its headers, which are optional.
    left_out = {"cub_select.cu", "highway_select.cpp", *([] if toolchain.find_nvcc() else RUNTIME)}
    sources = [path for path in native_files(".c", ".cpp", ".cu") if path.name not in left_out]
    entries = [
        {
            "directory": str(ROOT),
            "file": str(path),
            "arguments": [*compile_command(path), "-c", str(ROOT / path)],
        }
        for path in sources
    ]
    (ROOT / "compile_commands.json").write_text(json.dumps(entries, indent=1))
    return sources


def passes(command: list[str]) -> bool:
    tool = Path(sys.executable).with_name(command[0])
    done = subprocess.run([tool, *command[1:]], cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{' '.join(command[:4])} failed:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def native_checks() -> list[list[str]]:
    included = set(toolchain.sources("*.cpp")) - {toolchain.SHIM}
    units = [each for each in write_compile_commands() if each not in included]
    units.sort(key=lambda unit: unit.suffix != ".cpp")  # the slowest first
    formatted = map(str, native_files(".c", ".h", ".cpp", ".cu", ".cuh"))
    return [
        *(["clang-tidy", "--quiet", str(unit)] for unit in units),
        ["clang-format", "--dry-run", "--Werror", *formatted],
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-commands", action="store_true")
    parser.add_argument("--python", action="store_true", help="runs only ruff and mypy")
    arguments = parser.parse_args()
    if arguments.compile_commands:
        write_compile_commands()
        return 0
    commands = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"]]
    commands += [] if arguments.python else native_checks()
    with ThreadPoolExecutor(toolchain.jobs()) as pool:
        failures = list(pool.map(passes, commands)).count(False)
    print(f"lint: {failures} of {len(commands)} checks failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
