"""The GPU check calls nothing passed that did not run, and names what it left out."""

import json
import sys

import pytest

from tools import gpu_check

SKIPPED = "import pytest\ndef test_skipped(): pytest.skip('needs a unicorn')\n"
PASSED = "def test_passed(): assert 1 + 1 == 2\n"
NO_PACKAGE = "import pytest\npytest.importorskip('unicorn', reason='needs a unicorn')\n"


@pytest.mark.parametrize(
    ("files", "result", "not_run"),
    [
        ([SKIPPED], "ran no test", 1),
        ([""], "ran no test", 0),
        ([SKIPPED, PASSED, NO_PACKAGE], "passed", 2),
        ([PASSED.replace("2", "3")], "failed", 0),
    ],
)
def test_the_result_of_a_stage(tmp_path, files, result, not_run):
    for number, source in enumerate(files):
        (tmp_path / f"test_{number}.py").write_text(source)
    command = [sys.executable, "-m", "pytest", f"--rootdir={tmp_path}", str(tmp_path)]
    stage = gpu_check.Stage("tests", command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, True)
    outcome = gpu_check.run(stage, tmp_path, None)
    assert outcome.result == result
    assert outcome.not_run == ({"needs a unicorn": not_run} if not_run else {})


def test_it_builds_for_one_card_and_tests_before_it_times(tmp_path):
    steps = gpu_check.plan(tmp_path, "7.5", rehearse=False)
    names = [[stage.name for stage in stages] for stages in steps]
    assert names == [["build"], ["tests", "memcheck", "racecheck"], ["benchmark"]]
    assert steps[0][0].environment["TORCH_CUDA_ARCH_LIST"] == "7.5"


def test_without_a_card_it_stops_and_names_every_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(tmp_path)])
    assert gpu_check.main() == 1
    stages = json.loads((tmp_path / "summary.json").read_text())["stages"]
    assert [each["result"] for each in stages] == ["failed", *["not run"] * 5]
    assert "torch sees no GPU" in stages[0]["last_line"]
