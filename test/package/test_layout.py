"""The rules of docs/architecture.md that Python and the compiler do not enforce."""

import ast
import re

import pytest

from tools.toolchain import ROOT

PACKAGE = ROOT / "torchmask"
# Each may import only from those before it.
ORDER = [
    "_types",
    "_strides",
    "_versions",
    "_library",
    "_compat",
    "_ops",
    "_normalize",
    "_rules",
    "_accelerate",
]
ORDER += ["_compile", "_export", "_verify"]


def modules_of(part):
    return [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]


def test_imports_go_one_way():
    parts = {path.stem for path in PACKAGE.glob("_[a-z]*") if path.suffix in ("", ".py")}
    assert parts == set(ORDER)
    for rank, part in enumerate(ORDER):
        for path in modules_of(part):
            imported = set(re.findall(r"from torchmask(?:\.| import )(\w+)", path.read_text()))
            assert imported <= set(ORDER[: rank + 1]), path


COMPILER = PACKAGE / "_compile"
# Each may import only from those before it. A stage may import from all three, and no other.
SHARED = ["report", "ir", "operators"]
STAGES = ["capture", "rewrite", "screen", "pad", "protect", "wrap"]


def parts_of_the_compiler_in(folder):
    names = (name for path in (COMPILER / folder).rglob("*.py") for name in names_in(path))
    return {each.split(".")[2] for each in names if each.startswith("torchmask._compile.")}


def test_each_folder_of_the_compiler_is_a_stage_or_shared():
    assert {each.parent.name for each in COMPILER.glob("*/__init__.py")} == {*SHARED, *STAGES}


@pytest.mark.parametrize("folder", [*SHARED, *STAGES])
def test_a_stage_imports_only_what_all_stages_share(folder):
    allowed = SHARED[: SHARED.index(folder)] if folder in SHARED else SHARED
    assert parts_of_the_compiler_in(folder) <= {folder, *allowed}


def test_the_guide_lists_the_passes_in_their_order():
    from torchmask._compile.pipeline import PASSES, WRAPPERS

    functions = [each.run for each in PASSES] + [each.wrap for each in WRAPPERS]
    section = (ROOT / "docs/compiler.md").read_text().partition("## The passes")[2]
    table = [line for line in section.partition("\n## ")[0].splitlines() if line.startswith("| `")]
    listed = [name for line in table for name in re.findall(r"`(\w+)`", line.split("|")[3])]
    assert listed == [each.__name__ for each in functions]


def test_no_part_imports_the_probes():
    """They stand in _compat/, but use the whole package."""
    others = [each for each in PACKAGE.rglob("*.py") if each.parent.name != "probes"]
    assert [
        x for x in others if re.search(r"^\s*(from|import) .*probes", x.read_text(), re.M)
    ] == []


def test_what_differs_by_version_stays_in_one_package():
    comparison = r"sys\.version_info|torch\.__version__(\.startswith| [<>=])"
    users = [each for each in PACKAGE.rglob("*.py") if re.search(comparison, each.read_text())]
    assert {each.relative_to(PACKAGE).parts[0] for each in users} == {"_compat"}


def names_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def private_api_in(path):
    text = path.read_text()
    for name in names_in(path):
        if re.match(r"torch(\.(?!ops)\w+)*\._[a-zA-Z]|torch\.fx\.experimental", name):
            yield name
        # Of any object but one of our own. A named tuple's few are public.
        is_ours = re.match(r"(self|cls|ops|super\(\)|torchmask(\.\w+)*)\._\w+$", name)
        if re.search(r"\._(?!_|replace$|fields$)\w+$", name) and not is_ours:
            yield name
    yield from re.findall(r"""["'](?:aten|prims|torchvision)(?:\.|::)_\w+""", text)
    # The export IR's specification has these two.
    yield from re.findall(
        r"""meta(?:\[|\.\w+\()"(?!val"|stack_trace")\w+|"\w+" in \w+\.meta""", text
    )


def test_private_torch_api_stays_in_one_package():
    found = {path: set(private_api_in(path)) for path in PACKAGE.rglob("*.py")}
    is_inside = {path: path.is_relative_to(PACKAGE / "_compat") for path in found}
    assert {path: names for path, names in found.items() if names and not is_inside[path]} == {}
    assert sum(len(names) for path, names in found.items() if is_inside[path]) > 100


def test_the_shim_machinery_names_no_operator():
    schemas = (ROOT / "test/ops/schemas.txt").read_text()
    names = "|".join(set(re.findall(r"::([a-z]\w+)", schemas)) - {"unpack"})  # a method of torch's
    for path in (ROOT / "csrc/shim").glob("*.*"):
        code = re.sub(r"//.*", "", path.read_text())
        assert not re.findall(rf"(?<!::)\b(?:{names})\b", code), path
