"""Runs the Python in the README and the docs, and compares what it prints with what they show."""

import itertools
import re
import runpy

import pytest
from support import lines_of_stderr, python

from tools.toolchain import ROOT

# A snippet, and the output that may follow it.
SNIPPET = re.compile(r"```python\n(.*?)```\n(?:\n```\n(.*?)```)?", re.DOTALL)


def snippets():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        found = SNIPPET.findall(page.read_text())
        if page.name == "tutorial.md":  # one script, whose last steps need a GPU
            on_cpu = list(itertools.takewhile(lambda each: "cuda" not in each[0], found))
            scripts = [list(zip(*steps, strict=True)) for steps in (on_cpu, found)]
            found = [("\n\n".join(code), "".join(output)) for code, output in scripts]
        for number, (code, output) in enumerate(found):
            marks = [pytest.mark.cuda] if "cuda" in code else []
            yield pytest.param(code, output, id=f"{page.name}-{number}", marks=marks)


def test_every_snippet_is_found():
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    assert len(SNIPPET.findall(pages)) == pages.count("```py") > 5


def test_the_first_example_prints_nothing_else(tmp_path):
    code, output = SNIPPET.findall((ROOT / "README.md").read_text())[0]
    (tmp_path / "loss.py").write_text(code)
    done = python(tmp_path / "loss.py")
    assert (done.stdout.replace(f"{tmp_path}/", ""), lines_of_stderr(done)) == (output, [])


@pytest.mark.parametrize(("code", "output"), list(snippets()))
def test_a_snippet(code, output, tmp_path, capsys):
    if code.startswith(("@rule", "declare(")):  # a quotation, which would list its operator twice
        rules = ROOT.glob("torchmask/_compile/operators/families/*.py")
        assert any(code in each.read_text() for each in rules)
        return
    (tmp_path / "loss.py").write_text(code)
    runpy.run_path(str(tmp_path / "loss.py"))
    assert capsys.readouterr().out.replace(f"{tmp_path}/", "") == output
