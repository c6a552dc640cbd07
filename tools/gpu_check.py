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
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
TOTAL_SECONDS = 470
BENCHMARK_SECONDS = 90
PYTEST = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda"]
SMALL_SET = [*PYTEST, "test/cuda/test_device.py", "-k", "small_set"]
DESCRIBE = """
import torch
assert torch.cuda.is_available(), "torch sees no GPU; --rehearse runs without one"
print(torch.__version__, torch.cuda.get_device_name(), "%d.%d" % torch.cuda.get_device_capability())
"""


@dataclass
class Stage:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    runs_tests: bool = False
    seconds_to_spare: float = 0  # for the stages after it


@dataclass
class Outcome:
    name: str
    result: str
    seconds: float = 0
    last_line: str = ""
    not_run: dict[str, int] = field(default_factory=dict)  # how many tests, by reason


def sanitizer(tool: str, python: list[str], rehearse: bool) -> Stage:
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    command = [*python, *SMALL_SET] if rehearse else [program, *options, *python, *SMALL_SET]
    # In torch's pool, an overrun would land in another tensor and go unseen.
    unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Stage(
        f"{tool}-workload" if rehearse else tool, command, unpooled, True, BENCHMARK_SECONDS
    )


def plan(out: Path, capability: str, rehearse: bool) -> list[list[Stage]]:
    """The stages of one list run together. The benchmark has the machine to itself."""
    python = [sys.executable, "test/cuda/run.py"] if rehearse else [sys.executable]
    suite = [*python, *PYTEST, "--continue-on-collection-errors", "--durations=10"]
    if importlib.util.find_spec("xdist"):
        suite += ["-n", str(min(os.cpu_count() or 1, 12)), "--dist", "worksteal"]
    one_card = {"TORCHMASK_CUDA": "1", "TORCH_CUDA_ARCH_LIST": capability}
    build = [Stage("build", [sys.executable, "setup.py", "build_ext", "--inplace"], one_card)]
    checks = [Stage("tests", suite, {"OMP_NUM_THREADS": "2"}, True, BENCHMARK_SECONDS)]
    checks += [sanitizer(tool, python, rehearse) for tool in ("memcheck", "racecheck")]
    benchmark = [*python, "-m", "bench.gpu", "--json", str(out / "benchmark.json")]
    timing = [Stage("benchmark", [*benchmark, *["--rehearse"] * rehearse], one_card)]
    # The stand-in is built once, before several stages need it at the same time.
    stand_in = [[Stage("stand-in", [*python, "-c", DESCRIBE])]] if rehearse else []
    return [build, *stand_in, checks, timing]


def execute(stage: Stage, command: list[str], log: Path, seconds: float | None) -> str:
    # The interpreter's folder holds ninja, even where its environment is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **stage.environment}
    with log.open("w") as stream:
        try:
            process = subprocess.Popen(
                command,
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


def read_report(report: Path) -> tuple[int, Counter[str]]:
    """How many tests ran, and why the others did not."""
    cases = ElementTree.parse(report).findall(".//testcase") if report.exists() else []
    skips = [skip for case in cases for skip in case.findall("skipped")]
    # For a whole file, the reason is in the text.
    reasons = (
        (skip.text or "").partition("Skipped: ")[2].rstrip("\"')") or skip.get("message", "")
        for skip in skips
    )
    return len(cases) - len(skips), Counter(reasons)


def run(stage: Stage, out: Path, deadline: float | None) -> Outcome:
    start = time.monotonic()
    log, report = out / f"{stage.name}.log", out / f"{stage.name}.xml"
    report.unlink(missing_ok=True)
    command = [*stage.command, *[f"--junitxml={report}"] * stage.runs_tests]
    seconds = None if deadline is None else max(deadline - stage.seconds_to_spare - start, 0)
    result = execute(stage, command, log, seconds)
    ran, not_run = read_report(report)
    report.unlink(missing_ok=True)
    if stage.runs_tests and ran == 0 and result in ("passed", "failed"):
        result = "ran no test"
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    if result != "passed" or stage.name == "benchmark":
        print("\n".join([f"--- {log}", *lines[-100:]]), flush=True)
    print(f"{stage.name}: {result}", flush=True)
    last = next((line for line in reversed(lines) if line.startswith("=")), lines[-1])  # pytest's
    return Outcome(stage.name, result, round(time.monotonic() - start, 1), last, dict(not_run))


def run_all(out: Path, rehearse: bool) -> list[Outcome]:
    deadline = None if rehearse else time.monotonic() + TOTAL_SECONDS
    card = Stage("card", [sys.executable, "-c", DESCRIBE])
    outcomes = [] if rehearse else [run(card, out, deadline)]
    capability = "9.0" if rehearse else outcomes[0].last_line.rpartition(" ")[2]
    ready = all(each.result == "passed" for each in outcomes)
    for stages in plan(out, capability, rehearse):
        if ready:
            with ThreadPoolExecutor(len(stages)) as pool:
                outcomes += pool.map(lambda stage: run(stage, out, deadline), stages)
            # After a failed test the figures are still wanted, but a failed build ends it.
            ready = stages[0].runs_tests or outcomes[-1].result == "passed"
        else:
            outcomes += [Outcome(stage.name, "not run") for stage in stages]
        summary = {"rehearsal": rehearse, "stages": [asdict(each) for each in outcomes]}
        (out / "summary.json").write_text(json.dumps(summary, indent=1))
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu_check", help="for logs")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the stand-in, with no time limit"
    )
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    if arguments.rehearse:
        os.environ["TORCHMASK_STAND_IN"] = "1"
    outcomes = run_all(out, arguments.rehearse)

    print()
    for each in outcomes:
        print(f"{each.name:<20} {each.result:<15} {each.seconds:4.0f} s  {each.last_line[:100]}")
        for reason, count in each.not_run.items():
            print(f"    {count} not run: {reason}")
    if arguments.rehearse:
        print("A rehearsal on the stand-in. Not run: a GPU, compute-sanitizer, CUB, real timing.")
    return int(any(each.result != "passed" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
