"""Results survive a chart renderer that dies, and a terminal that lacks characters."""

import io
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error
from support.synthetic_margins import make_margin_table

import yeasayer
from yeasayer.cli import main
from yeasayer.core.errors import ResourceError
from yeasayer.reporting import drawing, renderer
from yeasayer.reporting.terminal_encoding import make_encodable


def test_analyze_saves_result_when_renderer_is_killed(tmp_path, monkeypatch, caplog):
    def start_dying_process():
        script = "import os, sys; sys.stdin.readline(); os.kill(os.getpid(), 9)"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", script], **pipes)

    monkeypatch.setattr(renderer, "_start_process", start_dying_process)
    monkeypatch.setattr(drawing, "_RENDERER", renderer.Renderer())
    result = yeasayer.analyze(make_margin_table(200), out=tmp_path, progress=False)
    assert yeasayer.load_result(tmp_path).to_dict() == result.to_dict()
    assert yeasayer.Judge(tmp_path)(9.0)
    assert "status -9" in (tmp_path / "report.html").read_text()
    assert caplog.text.count("status -9") == 1
    with expect_error(parameter="format", error_class=ResourceError):
        result.export(tmp_path / "figures", "csv,svg")
    assert not (tmp_path / "figures").exists()


def test_main_prints_when_terminal_is_cp1252(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_margin_table(200).write_csv("é数.csv")
    stream = io.TextIOWrapper(output := io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(drawing, "render_svg", lambda *_: "")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "argv", ["yeasayer", "analyze", "é数.csv", "--out", "run"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert "é\\u6570.csv" in output.getvalue().decode("cp1252")
    assert "é\\u6570.csv" in str(yeasayer.load_result("run"))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(), st.sampled_from(["ascii", "cp437", "cp1252", "latin-1"]))
def test_make_encodable_keeps_sign_of_number(text, encoding):
    assert make_encodable(f"{text}\N{MINUS SIGN}1.5", encoding).encode(encoding).endswith(b"-1.5")
