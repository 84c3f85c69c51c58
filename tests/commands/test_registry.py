import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import run_cli

import yeasayer
from yeasayer import commands

DUMMY_PACKAGE = {
    "__init__.py": "",
    "config.py": """
from yeasayer.core.base_config import BaseConfig, declare_option

class DummyConfig(BaseConfig):
    row_count: int = declare_option(3, "The number of rows.", "Dummy", "N", ge=1)
""",
    "run.py": """
from yeasayer.commands.base import BaseResult
from yeasayer.commands.dummy.config import DummyConfig

class Dummy(BaseResult):
    row_count: int

    def build_report(self):
        raise NotImplementedError

def dummy(**options):
    return Dummy(row_count=DummyConfig(**options).row_count)
""",
    "cli.py": """
from yeasayer.commands.dummy.config import DummyConfig
from yeasayer.commands.options import add_options

@add_options(DummyConfig)
def dummy(**options):
    from yeasayer.commands.dummy import run

    print(run.dummy(**options).model_dump_json())
""",
}


@pytest.fixture
def _register_dummy_command(tmp_path, monkeypatch):
    (tmp_path / "dummy").mkdir()
    for filename, source in DUMMY_PACKAGE.items():
        (tmp_path / "dummy" / filename).write_text(source)
    monkeypatch.setattr(commands, "__path__", [*commands.__path__, str(tmp_path)])
    commands.COMMANDS.append(
        commands.CommandSpec("dummy", {"dummy": "A test command."}, ("dummy",), "Dummy")
    )
    yield
    commands.COMMANDS.pop()
    for name in [name for name in sys.modules if name.startswith("yeasayer.commands.dummy")]:
        del sys.modules[name]


@pytest.mark.usefixtures("_register_dummy_command")
def test_registry_line_adds_subcommand_export_and_result_class(tmp_path):
    assert "Default: 3." in run_cli("dummy", "--help").out
    invalid_result = run_cli("dummy", "--row-count", 0)
    assert invalid_result.status == 2
    assert "--row-count" in invalid_result.err
    output = run_cli("dummy", "--row-count", 7).out
    assert json.loads(output) == {"row_count": 7}

    assert yeasayer.dummy().row_count == 3

    (tmp_path / "result.json").write_text(output)
    result = yeasayer.load_result(tmp_path)
    assert (type(result).__name__, result.row_count) == ("Dummy", 7)


def test_static_imports_equal_runtime_exports():
    statements = ast.parse(Path(yeasayer.__file__).read_text()).body
    type_checking_block = next(node for node in statements if isinstance(node, ast.If))
    static_names = [alias.asname for node in type_checking_block.body for alias in node.names]
    assert sorted(static_names) == yeasayer.__all__
    assert all(hasattr(yeasayer, name) for name in static_names)


def test_help_imports_no_numerical_library():
    script = """
import sys
from yeasayer.cli import build_app
app = build_app()
for arguments in [[], *([command.callback.__name__] for command in app.registered_commands)]:
    app([*arguments, "--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"--strengths" in process.stdout
    libraries = {"numpy", "polars", "pyarrow", "scipy", "sklearn", "torch", "transformers"}
    assert not libraries & set(process.stderr.decode().split())
