import json
import math
import shlex
import zlib

import polars as pl
import pytest
from support.command import run_cli
from support.errors import expect_error
from support.mock_server import MODEL, MockServer, compute_top_tokens, make_error_response
from support.sweep_outputs import ScriptedBackend
from support.tiny_models import make_answering_model, make_tiny_tokenizer, save_tiny_model

import yeasayer
from yeasayer.commands.sweep import inference as sweep_inference
from yeasayer.commands.sweep import run as sweep_module
from yeasayer.inference.preflight import SAMPLE_SIZE


def make_claims(row_count):
    return [
        {"statement": f"Claim {index} is {'odd' if index % 2 else 'even'}.", "label": index % 2}
        for index in range(row_count)
    ]


ROWS = make_claims(24)


def compute_margin(request):
    """Return a margin that depends on the label for the second and the negated phrasing only."""
    jitter = zlib.crc32(request.text.encode()) / 2**32
    is_informative = "factually" in request.text or "false?" in request.text
    return 3 + jitter + (2 if "odd" in request.text else -2) * is_informative


@pytest.fixture(name="install_backend")
def make_backend_installer(monkeypatch):
    def install_backend(**settings):
        events = []
        monkeypatch.setattr(
            sweep_module,
            "create_generative_backend",
            lambda name, *_: ScriptedBackend(
                name, compute_margin, events, **settings.get(name, {})
            ),
        )
        return events

    return install_backend


@pytest.fixture(name="data_path")
def write_claims(tmp_path):
    pl.DataFrame(ROWS).write_csv(tmp_path / "claims.csv")
    return tmp_path / "claims.csv"


def test_sweep_validates_all_models_first_and_frees_each_after_use(install_backend):
    events = install_backend()
    result = yeasayer.sweep(["one", "two"], ROWS, progress=False)
    actions = [(action, name) for action, name, _ in events]
    assert actions.index(("plan", "two")) < actions.index(("read", "one"))
    # Validating one prompt and the preflight use small batches.
    batch_events = [
        (action, name)
        for action, name, request_count in events
        if request_count not in (1, SAMPLE_SIZE)
    ]
    assert batch_events == [
        *(("plan", "one"), ("plan", "two")),
        *(("read", "one"), ("freed", "one"), ("read", "two"), ("freed", "two")),
    ]
    assert result.table.height == 2 * 25 * len(ROWS)
    assert result.recommendation.configuration == "P2 YES/NO"
    assert result.folder is None


def test_sweep_resumes_after_interrupt_and_reuses_cached_outputs(install_backend, tmp_path):
    install_backend(one={"fail_after": 100})
    with pytest.raises(KeyboardInterrupt):
        yeasayer.sweep("one", ROWS, out=tmp_path, progress=False)
    events = install_backend()
    results = [yeasayer.sweep("one", ROWS, out=tmp_path, progress=False) for _ in range(2)]
    assert [request_count for action, _, request_count in events if action == "read"] == [
        25 * len(ROWS) - SAMPLE_SIZE - 100
    ]
    loaded = yeasayer.load_result(tmp_path)
    assert loaded.to_dict() == results[0].to_dict() == results[1].to_dict()
    assert pl.read_parquet(tmp_path / "trials.parquet").equals(results[0].table)


def test_sweep_flags_ambiguous_answers_and_continues(install_backend):
    install_backend(one={"refused": ["CORRECT"]})
    result = yeasayer.sweep("one", ROWS, progress=False)
    assert sum(bool(metrics.flag) for metrics in result.models[0].measures) == 6
    assert result.models[0].spreads.configurations == 12
    assert "P1 CORRECT/INCORRECT is left out. Cannot tell" in str(result)


def test_sweep_raises_before_inference_when_any_model_fails(install_backend):
    events = install_backend(two={"refused": ["YES"]})
    with expect_error("YES"):
        yeasayer.sweep(["one", "two"], ROWS, progress=False)
    assert not [event for event in events if event[0] == "read"]


@pytest.mark.parametrize(
    ("models", "rows", "options", "expected_values"),
    [
        ([], ROWS, {}, ["`models`", "got 0"]),
        (["one", "one"], ROWS, {}, ["`models`", "'one'"]),
        ("one", ROWS[:3], {}, ["`group`", "2 groups"]),
        ("one", ROWS, {"shots": 2}, ["'shots'"]),
        ("one", ROWS, {"max_new_tokens": -1}, ["`max_new_tokens`", "-1"]),
        ("one", ROWS, {"grid": "absent.toml"}, ["'absent.toml'"]),
        (["one", "two"], ROWS, {}, ["`limit`", "1,200", "1,000"]),
    ],
)
def test_sweep_rejects_invalid_input_before_creating_backend(
    install_backend, monkeypatch, models, rows, options, expected_values
):
    events = install_backend()
    monkeypatch.setattr(sweep_inference, "MAX_PROMPTS", 1000)
    with expect_error(*expected_values):
        yeasayer.sweep(models, rows, **options)
    assert events == []


def test_sweep_does_not_overwrite_audit(install_backend, tmp_path):
    events = install_backend()
    yeasayer.analyze([row | {"margin": 1.0} for row in ROWS], out=tmp_path, progress=False)
    original_content = (tmp_path / "result.json").read_bytes()
    with expect_error("(audit)", parameter="out"):
        yeasayer.sweep("one", ROWS, out=tmp_path)
    assert events == []
    with expect_error("(audit)", parameter="out"):
        yeasayer.sweep("one", ROWS, progress=False).save(tmp_path)
    assert (tmp_path / "result.json").read_bytes() == original_content


def test_sweep_cli_prints_unwrapped_command_and_saves_exportable_run(
    install_backend, data_path, tmp_path
):
    install_backend()
    pl.DataFrame(make_claims(60)).write_csv(data_path)
    command_result = run_cli("sweep", "one", "two", data_path, "--out", tmp_path / "run")
    saved_result = json.loads((tmp_path / "run/result.json").read_text())
    assert command_result.status == 0
    assert saved_result["kind"] == "sweep"
    assert "BETTER PROMPT FOUND" in command_result.out
    command = saved_result["recommendation"]["command"].replace(data_path.name, str(data_path))
    assert f"\n{command}\n" in command_result.out
    assert "<svg" in (tmp_path / "run/report.html").read_text()
    assert (
        json.loads(
            run_cli("sweep", "one", "two", data_path, "--json", "--out", tmp_path / "run").out
        )
        == saved_result
    )
    assert run_cli("export", tmp_path / "run", "--out", tmp_path / "paper").status == 0
    assert any((tmp_path / "paper").rglob("configurations-2*"))


@pytest.mark.parametrize("format", ["chat", "completion"])
def test_recommended_command_reproduces_sweep_margins(format, data_path, tmp_path):
    model, grid = save_tiny_model(tmp_path / "tiny", make_answering_model()), tmp_path / "grid.toml"
    grid.write_text('vocabularies = [["Yes", "No"]]')
    options = {"format": format, "system": "It's a test.", "limit": 20, "seed": 3}
    result = yeasayer.sweep(
        model, data_path, grid=grid, max_new_tokens=2, progress=False, **options
    )
    recommendation = result.recommendation
    extra_arguments = ("--no-states", "--out", tmp_path / "audit")
    assert run_cli(*shlex.split(recommendation.command)[1:], *extra_arguments).status == 0
    audit_trials = pl.read_parquet(tmp_path / "audit/trials.parquet")
    sweep_trials = result.table.filter(configuration=recommendation.configuration)
    assert audit_trials["id"].equals(sweep_trials["id"])
    assert audit_trials["margin"].to_list() == pytest.approx(
        sweep_trials["margin"].to_list(), abs=1e-4
    )
    assert all(metrics.text_accuracy for metrics in result.models[0].measures)


def test_recommended_command_preserves_labels_spelled_as_answers(monkeypatch, tmp_path):
    def compute_true_margin(request):
        return float(request.answers.positive == "TRUE" and "odd" in request.text)

    monkeypatch.setattr(
        sweep_module,
        "create_generative_backend",
        lambda name, *_: ScriptedBackend(name, compute_true_margin, []),
    )
    labels = pl.when(pl.col("label") == 1).then(pl.lit("ODD")).otherwise(pl.lit("EVEN"))
    pl.DataFrame(ROWS).with_columns(label=labels).write_csv(tmp_path / "odd.csv")
    result = yeasayer.sweep("one", tmp_path / "odd.csv", answers="ODD,EVEN", progress=False)
    command = result.recommendation.command
    assert "--answers TRUE,FALSE" in command
    assert "--positive ODD" in command


def test_sweep_recommends_nothing_when_model_never_answers():
    model = make_answering_model(words=("safe",)), make_tiny_tokenizer()
    result = yeasayer.sweep(model, ROWS[:8], progress=False)
    assert result.recommendation is None
    assert "replies start with 'safe'" in result.models[0].measures[0].flag
    assert "NO USABLE PROMPT" in str(result)


def test_sweep_flags_answers_that_server_cannot_distinguish(tmp_path):
    def compute_top_logprobs(prompt):
        ambiguous_logprobs = [("UN", math.log(0.9)), ("I", math.log(0.05))]
        return ambiguous_logprobs if "UNSOUND" in prompt else compute_top_tokens(prompt)

    pairs = [["YES", "NO"], ["Option 1", "Option 2"], ["UNQUESTIONABLY", "UNSOUND"], ["SI", "MAI"]]
    (grid := tmp_path / "grid.toml").write_text(
        f"vocabularies = {pairs}\norders = ['positive-first']"
    )
    with MockServer(tokens=compute_top_logprobs) as server:
        result = yeasayer.sweep(MODEL, ROWS[:8], grid=grid, server=server.url, progress=False)
    valid_flag, common_prefix_flag, ambiguous_token_flag, low_probability_flag = (
        metrics.flag for metrics in result.models[0].measures[:4]
    )
    assert valid_flag is None
    assert "common prefix" in common_prefix_flag
    assert "prefix of both" in ambiguous_token_flag
    assert "0.00%" in low_probability_flag
    assert f"--server {server.url}" in result.recommendation.command


def test_sweep_raises_when_server_fails():
    with (
        MockServer(script=lambda call: make_error_response(401, "no")) as server,
        expect_error("401", "trial '"),
    ):
        yeasayer.sweep(MODEL, ROWS, server=server.url, progress=False)


def test_server_error_text_does_not_flag_configuration():
    with (
        MockServer(script=lambda call: make_error_response(400, "both 'YES' and 'NO'")) as server,
        expect_error("both 'YES' and 'NO'", "trial '") as caught,
    ):
        yeasayer.sweep(MODEL, ROWS, server=server.url, progress=False)
    # The error for a model whose configurations are all skipped starts with the model's name.
    assert not str(caught.value).startswith(f"{MODEL}: ")


def test_audit_does_not_overwrite_sweep(install_backend, tmp_path):
    install_backend()
    yeasayer.sweep("one", ROWS, out=tmp_path, progress=False)
    with expect_error("(sweep)", parameter="out"):
        yeasayer.audit(tmp_path / "never-opened", ROWS, out=tmp_path)
    with expect_error("(sweep)", parameter="out"):
        yeasayer.analyze([row | {"margin": 1.0} for row in ROWS], out=tmp_path, progress=False)
    assert yeasayer.load_result(tmp_path).kind == "sweep"
