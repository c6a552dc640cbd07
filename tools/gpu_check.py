"""Builds torchmask in place, then tests and times it on a GPU. Works offline, within 8 minutes."""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOTAL_SECONDS = 470
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
SMALL_SET = [*PYTEST, "test/test_cuda.py", "-k", "small_set"]
DESCRIBE = "import sys, torch; print(sys.version, torch.__version__, torch.version.cuda, sep='\\n')"


@dataclass
class Stage:
    name: str
    command: list[str]
    seconds: float = TOTAL_SECONDS
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Outcome:
    name: str
    result: str
    seconds: float
    last_line: str


def sanitizer(tool: str, rehearse: bool) -> Stage:
    if rehearse:
        return Stage(f"{tool}-workload-on-cpu", [*SMALL_SET, "-m", "not cuda"])
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    # In torch's pool, an overrun would land in another tensor and go unseen.
    unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Stage(tool, [program, *options, *SMALL_SET, "-m", "cuda"], environment=unpooled)


def plan(out: Path, rehearse: bool) -> list[list[Stage]]:
    """The stages of one list run together. The benchmark has the machine to itself."""
    python = sys.executable
    describe = DESCRIBE if rehearse else f"{DESCRIBE}; print(torch.cuda.get_device_name())"
    build = [python, "setup.py", "build_ext", "--inplace"]
    benchmark = [python, "-m", "bench.gpu", "--json", str(out / "benchmark.json")]
    suite = [*PYTEST, "-m", "cuda", "--continue-on-collection-errors", "--durations=10"]
    if importlib.util.find_spec("xdist"):
        suite += ["-n", str(min(os.cpu_count() or 1, 12)), "--dist", "worksteal"]
    return [
        [
            Stage("environment", [python, "-c", describe]),
            Stage("build", build, environment={"TORCHMASK_CUDA": "1"}),
        ],
        [Stage("benchmark", [*benchmark, *["--rehearse"] * rehearse], seconds=90)],
        [
            Stage("tests", suite, environment={"OMP_NUM_THREADS": "2"}),
            sanitizer("memcheck", rehearse),
            sanitizer("racecheck", rehearse),
        ],
    ]


def execute(stage: Stage, log: Path, seconds: float | None) -> str:
    # The interpreter's folder holds ninja, even where its environment is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **stage.environment}
    with log.open("w") as stream:
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                start_new_session=True,
            )
        except OSError as error:
            print(error, file=stream)
            return "could not start"
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return "timed out"


def run(stage: Stage, out: Path, deadline: float | None) -> Outcome:
    start = time.monotonic()
    log = out / f"{stage.name}.log"
    seconds = None if deadline is None else max(min(stage.seconds, deadline - start), 0)
    result = execute(stage, log, seconds)
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    if result != "passed" or stage.name == "benchmark":
        print("\n".join([f"--- {log}", *lines[-100:]]), flush=True)
    print(f"{stage.name}: {result}", flush=True)
    return Outcome(stage.name, result, round(time.monotonic() - start, 1), lines[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu_check", help="for logs")
    parser.add_argument(
        "--rehearse", action="store_true", help="run what needs no GPU, with no time limit"
    )
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    deadline = None if arguments.rehearse else time.monotonic() + TOTAL_SECONDS

    outcomes: list[Outcome] = []
    for stages in plan(out, arguments.rehearse):
        with ThreadPoolExecutor(len(stages)) as pool:
            outcomes += pool.map(lambda stage: run(stage, out, deadline), stages)
        summary = {"rehearsal": arguments.rehearse, "stages": [asdict(each) for each in outcomes]}
        (out / "summary.json").write_text(json.dumps(summary, indent=1))

    print("\nA rehearsal: nothing ran on a GPU." if arguments.rehearse else "")
    for each in outcomes:
        print(f"{each.name:<26} {each.result:<10} {each.seconds:6.0f} s  {each.last_line[:100]}")
    return int(any(each.result != "passed" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
