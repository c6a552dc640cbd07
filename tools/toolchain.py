"""How the native sources are found and compiled."""

import hashlib
import itertools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSIONS = runpy.run_path(str(ROOT / "torchmask/_versions.py"))  # importing needs a built package
OBJECTS = Path("build/objects")  # of both libraries, each at the path of its source
SHIM = Path("csrc/UnifiedSource.cpp")
CORE_NAME = "_core.abi3.so"
# Calls within the core go straight to their target.
CORE_LINK_FLAGS = [f"-Wl,-soname,{CORE_NAME}", "-Wl,-Bsymbolic", "-ldl"]

# A fused multiply-add would change the bits of normalize.
C_FLAGS = ["-std=c11", "-O3", "-Wall", "-Wextra", "-ffp-contract=off", "-fPIC"]
CXX_FLAGS = ["-std=c++20", "-O2", "-Wall", "-Wextra", "-fPIC"]
HIDDEN = "-fvisibility=hidden"

# With no card in sight: machine code for these, each of which serves its whole generation, and PTX
# for later ones. More would lengthen the build.
DEFAULT_ARCHITECTURES = (75, 80, 90)
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


def sources(pattern: str) -> list[Path]:
    """The files under csrc/ that match `pattern`, relative to the root."""
    return sorted(path.relative_to(ROOT) for path in (ROOT / "csrc").rglob(pattern))


def shim_sources() -> list[Path]:
    """What it takes to build the shim again."""
    headers = [each for each in sources("*.h") if each.parts[1] in ("shim", "accelerate")]
    return [*sources("*.cpp"), *headers, Path("csrc/torchmask.h")]


def source_digest() -> str:
    digest = hashlib.sha256()
    for source in sources("*.*"):
        digest.update(bytes(source) + (ROOT / source).read_bytes())
    return digest.hexdigest()


def c_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "cc"))


def shim_compiler() -> list[str]:
    import torch

    # As system headers, torch's own raise no warnings.
    include = Path(torch.__file__).parent / "include"
    headers = [f"-isystem{include}", f"-isystem{include}/torch/csrc/api/include"]
    # Makes the object out of date when torch is replaced in the same place.
    version = f'-DTORCHMASK_TORCH="{torch.__version__}"'
    return [*shlex.split(os.environ.get("CXX", "c++")), *CXX_FLAGS, HIDDEN, *headers, version]


def torch_link_flags() -> list[str]:
    import torch

    return [f"-L{Path(torch.__file__).parent / 'lib'}", "-lc10", "-ltorch_cpu"]


def _default_architectures(known: list[int]) -> list[str]:
    """For the cards present, or else for all that torch supports. nvcc compiles for `known`."""
    import torch

    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    cards = {10 * major + minor for major, minor in capabilities if (major, minor) >= (7, 0)}
    # A card that is newer than nvcc runs the code or the PTX of an older one.
    numbers = {max(n for n in known if n <= card) for card in cards if card >= min(known)}
    if not numbers:
        in_torch = [int(re.findall(r"\d+", each)[0]) for each in torch.cuda.get_arch_list()]
        oldest = min(min(in_torch, default=0), DEFAULT_ARCHITECTURES[-1])
        numbers = {n for n in DEFAULT_ARCHITECTURES if n >= oldest}
    return [*(f"sm_{n}" for n in sorted(numbers)), f"compute_{max(numbers)}"]


def _parse_architectures(wanted: str) -> list[str]:
    for name, numbers in NAMED_ARCHITECTURES.items():
        wanted = re.sub(rf"\b{name}\b", numbers, wanted)
    targets = []
    for entry in re.findall(r"[^;,\s]+", wanted):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise RuntimeError(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected entries such as 8.0 or 9.0+PTX"
            )
        targets.append(f"sm_{match[1]}{match[2]}")
        if match[3]:
            targets.append(f"compute_{match[1]}{match[2]}")
    return list(dict.fromkeys(targets))


@dataclass(frozen=True)
class Nvcc:
    path: str

    def architectures(self) -> list[str]:
        """The targets to build, such as sm_90 and, for PTX, compute_90."""
        if wanted := os.environ.get("TORCH_CUDA_ARCH_LIST"):
            return _parse_architectures(wanted)
        known = subprocess.check_output([self.path, "--list-gpu-code"], text=True)
        return _default_architectures([int(n) for n in re.findall(r"sm_(\d+)", known)])

    def command(self) -> list[str]:
        targets = [
            f"-gencode=arch=compute_{target.partition('_')[2]},code={target}"
            for target in self.architectures()
        ]
        flags = ["-std=c++17", "-O3", "-DNDEBUG", f"-Xcompiler=-fPIC,{HIDDEN}"]
        return [self.path, *flags, "--threads=0", *targets]

    def version(self) -> str:
        banner = subprocess.check_output([self.path, "--version"], text=True)
        return re.findall(r"release (\d+\.\d+)", banner)[0]

    def _plan(self) -> str:
        """nvcc may be a wrapper script, so its own path says nothing about the toolkit's."""
        command = [self.path, "--dryrun", "unused.o"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr

    def include_flags(self) -> list[str]:
        return [f"-isystem{folder}" for folder in re.findall(r'"-I([^"]+)', self._plan())]

    def link_flags(self) -> list[str]:
        """Links the runtime statically and privately, so that it cannot clash with torch's."""
        plan = self._plan()
        folders = re.findall(r'"?-L([^"\s]+)', plan)
        folders += [f"{top}/lib" for top in re.findall(r"#\$ TOP=(.+)", plan)]
        search = [f"-L{folder}" for folder in dict.fromkeys(folders) if "stubs" not in folder]
        return [*search, "-lcudart_static", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]


def _has_a_card() -> bool:
    import torch

    return torch.cuda.device_count() > 0


def find_nvcc() -> Nvcc | None:
    """The CUDA compiler to build with, or None for a CPU-only build. No GPU is needed."""
    wanted = os.environ.get("TORCHMASK_CUDA", "")
    if wanted not in ("", "0", "1", "if-gpu"):
        raise RuntimeError(f"TORCHMASK_CUDA must be 0 or 1, or if-gpu, but is {wanted!r}")
    if wanted == "0":
        return None
    if wanted == "if-gpu" and not _has_a_card():
        print(
            "There is no GPU, so no CUDA kernels are built. `make build` builds them.", flush=True
        )
        return None
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    for candidate in [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]:
        if path := shutil.which(candidate):
            return Nvcc(path)
    if wanted == "1":
        raise RuntimeError("TORCHMASK_CUDA=1, but nvcc is neither on PATH nor under CUDA_HOME")
    return None


def core_compilers(nvcc: Nvcc | None) -> dict[Path, list[str]]:
    """The command for each source of the core. Only one C file differs with CUDA."""
    c = [*c_compiler(), *C_FLAGS, HIDDEN]
    compilers = dict.fromkeys(sources("*.c"), c)
    if nvcc is None:
        return compilers
    compilers[Path("csrc/shim/host.c")] = [*c, "-DTORCHMASK_WITH_CUDA"]
    # The tests read the PTX that is kept beside each object.
    cuda = [*nvcc.command(), "--keep"]
    kept = {each: [*cuda, f"--keep-dir={(OBJECTS / each).parent}"] for each in sources("*.cu")}
    return kept | compilers


def _recipe_of(target: Path, command: list[str]) -> str:
    """By the inputs' contents and not their times, which a copy of the tree renews."""
    inputs = target.with_suffix(".d").read_text().partition(":")[2].replace("\\\n", " ")
    digest = hashlib.sha256(b"\0".join((ROOT / path).read_bytes() for path in shlex.split(inputs)))
    return f"{shlex.join(command)}\n{digest.hexdigest()}"


def _is_current(target: Path, command: list[str]) -> bool:
    try:
        recorded = target.with_suffix(".cmd").read_text()
        return target.exists() and recorded == _recipe_of(target, command)
    except (OSError, ValueError):
        return False


def _turn_of(source: Path) -> int:
    """The slowest sources come first, so that the last one does not compile alone."""
    kinds = ("cuda/reduce/", "UnifiedSource", "portable", "cuda/", "isa/", "")
    return next(turn for turn, kind in enumerate(kinds) if kind in str(source))


@dataclass
class FailedToCompile(Exception):
    source: Path
    output: str


def compile_objects(compilers: dict[Path, list[str]], folder: Path) -> list[str]:
    """Compiles each source with its command, in parallel, unless its object is up to date."""
    targets = {source: folder.resolve() / f"{source}.o" for source in compilers}
    commands = {}
    for source, target in targets.items():
        files = ["-MF", str(target.with_suffix(".d")), "-c", str(source), "-o", str(target)]
        commands[source] = [*compilers[source], "-MMD", *files]
    stale = [each for each in compilers if not _is_current(targets[each], commands[each])]
    stale.sort(key=_turn_of)
    numbers = itertools.count(1)

    def build(source: Path) -> None:
        print(f"[{next(numbers)}/{len(stale)}] compiling {source}\n", end="", flush=True)
        record = targets[source].with_suffix(".cmd")
        record.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)  # an interrupted compiler may leave half an object
        done = subprocess.run(commands[source], cwd=ROOT, stderr=subprocess.PIPE, text=True)
        print(done.stderr, end="", file=sys.stderr, flush=True)
        if done.returncode != 0:
            raise FailedToCompile(source, done.stderr)
        record.with_suffix(".warnings").write_text(done.stderr)
        record.write_text(_recipe_of(targets[source], commands[source]))

    with ThreadPoolExecutor(jobs()) as pool:
        list(pool.map(build, stale))
    return list(map(str, targets.values()))


def jobs() -> int:
    return int(os.environ.get("MAX_JOBS", len(os.sched_getaffinity(0))))
