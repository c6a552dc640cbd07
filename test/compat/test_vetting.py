"""On a version that is not listed, the probes decide which features stay on."""

import json
import re
import subprocess
import warnings
from unittest import mock

import pytest
import torch
from support import python

import torchmask
from tools.toolchain import ROOT
from torchmask import __main__ as report
from torchmask._compat import features, vetting
from torchmask._compat.features import Feature
from torchmask._versions import IN_WORDS, NEWEST_TORCH, OLDEST_TORCH, TESTED

# Both the program and its probes load this, as they would a changed torch.
NEXT_TORCH = """
import torch.fx.experimental.sym_node as module
module.SymNode.evaluate = lambda node, *_, **__: node.shape_env.evaluate_expr(node.expr, node.hint)
"""
PROGRAM = """
import torch, torchmask, torchmask._versions
torchmask._versions.TESTED.clear()

def step(x, m):
    kept = x[m]
    total = kept.logsumexp(0)
    return total + kept[0] if len(kept) else total

x = torch.ones(3)
for function in (step, lambda x, m: step(x, m)):
    assert torchmask.compile(function, backend="aot_eager")(x, x < 0) == -torch.inf
print(torchmask.explain(lambda x: x[x > 0].exp().sum(), backend="aot_eager")(x).static)
"""


@pytest.mark.slow
def test_a_hook_that_has_fallen_silent_is_found(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NEXT_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = python("-c", PROGRAM, TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr
    (warning,) = re.findall("Warning: .*", done.stderr)
    assert "untested on torch" in warning and Feature.FIXED_SHAPES.value in warning
    (record,) = tmp_path.glob("torchmask/*/probes.json")
    assert "every_question_about" in json.loads(record.read_text())["FIXED_SHAPES"]


@pytest.fixture
def untested(monkeypatch, tmp_path):
    """Returns a function that does what a new process would."""
    torchmask.compile(abs)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(vetting, "TESTED", {})

    def start_anew():
        vetting.failures.cache_clear()
        monkeypatch.setattr(vetting, "is_pending", True)
        monkeypatch.setattr(features, "_turned_off", set())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            vetting.vet_once()
            vetting.vet_once()
        (warning,) = caught
        return str(warning.message)

    yield start_anew
    vetting.failures.cache_clear()


def test_the_probes_pass_as_a_program_whatever_the_settings(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    assert vetting._run_probes() == {}


def test_they_run_once_for_each_install(untested):
    with mock.patch.object(vetting, "_run_probes", return_value={}) as run:
        messages = untested(), untested()
        assert run.call_count == 1
        with mock.patch.object(vetting, "source_digest", lambda: "an upgrade"):
            untested()
    assert run.call_count == 2
    assert all(IN_WORDS in each and each.endswith("off: none.") for each in messages)


def test_a_cache_that_cannot_be_written_is_no_error(untested, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "/dev/null/cache")
    with mock.patch.object(vetting, "_run_probes", return_value={}):
        assert untested().endswith("off: none.")


def test_probes_that_do_not_finish_turn_it_off_for_this_process(untested):
    killed = subprocess.CalledProcessError(-9, "python")
    with mock.patch.object(vetting, "_run_probes", side_effect=[killed, {}]):
        assert Feature.FIXED_SHAPES.value in untested()
        assert untested().endswith("off: none.")


def test_a_feature_that_is_off_refuses_and_the_others_work(untested, capsys):
    with mock.patch.object(vetting, "_run_probes", return_value={"STATIC": "a probe"}):
        message = untested()
    assert "off: static=True; torchmask.export" in message
    x, step = torch.ones(3), lambda x: x[x > 0].exp().sum()
    assert torchmask.explain(step, backend="aot_eager")(x).static
    assert not torchmask.explain(step, backend="aot_eager", static=True)(x).static
    with pytest.raises(RuntimeError, match=r"static=True.*cannot steer"):
        torchmask.compile(step, static=True)
    with pytest.raises(RuntimeError, match=r"export: .*cannot steer"):
        torchmask.export(torch.nn.ReLU(), (x,))
    report.main()
    assert "turned off    static=True: a probe" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [(f"{NEWEST_TORCH}.3+cpu", True), ("9.0.0", False), (f"{NEWEST_TORCH}.0.dev20260101", False)],
)
def test_which_versions_count_as_tested(monkeypatch, version, is_tested):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(vetting, "_python", lambda: TESTED[NEWEST_TORCH])
    assert vetting.is_tested() == is_tested
    monkeypatch.setattr(vetting, "_python", lambda: f"{TESTED[NEWEST_TORCH]}t")
    assert not vetting.is_tested()


def test_a_tested_version_runs_no_probe(monkeypatch):
    monkeypatch.setattr(vetting, "is_pending", True)
    with mock.patch.object(vetting, "failures") as failures:
        vetting.vet_once()
    failures.assert_not_called()


def test_the_docs_and_the_requirements_follow_the_list():
    expected = [
        ("README.md", IN_WORDS),
        ("docs/install.md", f"| torch | {' | '.join(TESTED)} |"),
        ("docs/install.md", f"| Python | {' | '.join(TESTED.values())} |"),
        ("pyproject.toml", f'"torch>={OLDEST_TORCH}"'),
        ("pyproject.toml", f'requires-python = ">={TESTED[OLDEST_TORCH]}"'),
        ("requirements/build.txt", f"torch=={NEWEST_TORCH}."),
        (".ci/run", f"TORCH={OLDEST_TORCH} "),
    ]
    assert [(name, text) for name, text in expected if text not in (ROOT / name).read_text()] == []
