"""Runs make targets in turn, and prints how long each took. `a+b` runs two side by side."""

import functools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor


def make(target: str, done: list[str]) -> tuple[int, float]:
    start, skipped = time.monotonic(), (f"--assume-old={each}" for each in done)
    status = subprocess.run(["make", "--no-print-directory", *skipped, target]).returncode
    return status, time.monotonic() - start


def main(phases: list[str]) -> int:
    start, failed = time.monotonic(), []
    seconds: dict[str, float] = {}
    for phase in phases:
        targets = phase.split("+")
        with ThreadPoolExecutor(len(targets)) as pool:
            outcomes = list(pool.map(functools.partial(make, done=list(seconds)), targets))
        for target, (status, taken) in zip(targets, outcomes, strict=True):
            seconds[target] = taken
            failed += [target] * (status != 0)
        if failed:
            break
    print()
    for name, taken in [*seconds.items(), ("in all", time.monotonic() - start)]:
        print(
            f"{name:<12}{int(taken // 60):4} min {int(taken % 60):2} s", "FAILED" * (name in failed)
        )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
