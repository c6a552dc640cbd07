"""The command line and the report of the benchmarks for a GPU."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch


def target(name: str, value: float, bound: float, at_least: bool = True) -> dict[str, Any]:
    met = value >= bound if at_least else value <= bound
    return {"name": name, "value": value, "least" if at_least else "most": bound, "met": met}


def show(name: str, result: dict[str, Any]) -> None:
    print(name)
    for who, timing in result["timings"].items():
        print(f"  {who:<32} {timing['seconds'] * 1e6:10.1f} us  x{timing['ratio']:.2f}")
    for each in result["targets"]:
        bound = each.get("least", each.get("most"))
        verdict = "met" if each["met"] else "MISSED"
        print(f"  {each['name']:<32} {each['value']:10.3f}     target {bound:.2f}: {verdict}")
    sys.stdout.flush()


def main(description: str, cases: Mapping[str, Callable[[bool], dict[str, Any]]]) -> int:
    """Each case is told whether this is a rehearsal. Its result is saved as soon as it is known."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, required=True, help="where to save the results")
    parser.add_argument(
        "--rehearse", action="store_true", help="use small tensors: the figures mean nothing"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU; tools/gpu_check.py --rehearse runs this without one")
    results: dict[str, Any] = {}
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "results": results}
    print(f"GPU: {report['gpu']}")
    torch.manual_seed(0)
    for name, run in cases.items():
        try:
            results[name] = run(arguments.rehearse)
            show(name, results[name])
        except Exception as error:  # GPU time is scarce, so the other results are still wanted
            traceback.print_exc()
            results[name] = {"error": repr(error)}
        arguments.json.write_text(json.dumps(report, indent=1))
    return int(any("error" in result for result in results.values()))
