"""The benchmarks need optional tools and do not run in CI, so their imports are checked here."""

import ast
import pkgutil
import symtable
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT_PACKAGES = ("yeasayer", "tests", "benchmarks", "validation")
SCRIPTS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("validation/*.py")])


def find_project_imports(source):
    """Yield the dotted name of each import from this project, and of each `module.attribute`."""
    nodes, names_by_alias = [*ast.walk(ast.parse(source))], {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if (name := prefix + alias.name).partition(".")[0] in PROJECT_PACKAGES:
                    names_by_alias[alias.asname or alias.name] = name
                    yield name
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=alias)) if alias in names_by_alias:
                yield f"{names_by_alias[alias]}.{node.attr}"
            case ast.Constant(value=str(text)) if text.lstrip().startswith("import sys"):
                yield from find_project_imports(text)  # A program for `python -c`.


def is_defined(name):
    package, module, *attributes = [*name.split("."), ""]
    if package == "benchmarks":
        # Parsed and not imported, because the module may import a tool that is not installed.
        if not (path := ROOT / package / f"{module}.py").exists():
            return False
        symbols = symtable.symtable(path.read_text("utf-8"), path.name, "exec").get_symbols()
        return attributes[0] in {"", *(s.get_name() for s in symbols if s.is_local())}
    try:
        pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        return False
    return True


def find_unresolved_imports(source):
    return {name for name in find_project_imports(source) if not is_defined(name)}


@pytest.fixture(autouse=True)
def add_root_to_sys_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: f"{path.parent.name}.{path.stem}")
def test_script_imports_resolve(path):
    assert find_unresolved_imports(path.read_text("utf-8")) == set()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from tests.support.removed import name", "tests.support.removed.name"),
        ("from yeasayer.core.errors import InputError, removed", "yeasayer.core.errors.removed"),
        ("from benchmarks import removed", "benchmarks.removed"),
        ("from benchmarks import timing\ntiming.removed()", "benchmarks.timing.removed"),
        ("program = 'import sys, yeasayer; yeasayer.removed()'", "yeasayer.removed"),
    ],
)
def test_import_check_reports_stale_name(source, expected):
    assert find_unresolved_imports(source) == {expected}
