"""The rules of docs/architecture.md that Python and the compiler do not enforce."""

import ast
import re

from tools.toolchain import ROOT

PACKAGE = ROOT / "torchmask"
# Each may import only from those before it.
ORDER = [
    "_types",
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


def private_torch_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_private_torch_api_stays_in_one_package():
    users = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        for name in private_torch_names(path)
        if re.match(r"torch(\.(?!ops)\w+)*\._[a-zA-Z]", name)
    }
    assert users == {"_compat"}


def test_the_shim_machinery_names_no_operator():
    schemas = (ROOT / "test/ops/schemas.txt").read_text()
    names = "|".join(set(re.findall(r"::([a-z]\w+)", schemas)) - {"unpack"})  # a method of torch's
    for path in (ROOT / "csrc/shim").glob("*.*"):
        code = re.sub(r"//.*", "", path.read_text())
        assert not re.findall(rf"(?<!::)\b(?:{names})\b", code), path
