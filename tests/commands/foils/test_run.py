import pytest
from support.errors import expect_error
from support.flow_corpus import write_corpus
from support.foil_server import PARAPHRASE_FOIL, UNGRAMMATICAL_FOIL, VALID_FOIL, make_foil_server
from support.mock_server import MODEL

from yeasayer.backends.factory import create_backend
from yeasayer.commands.foils.config import FoilsConfig
from yeasayer.commands.foils.inference import generate_foils
from yeasayer.core.configs import ModelConfig
from yeasayer.storage.run_context import RunContext
from yeasayer.storage.run_directory import RunDirectory


def run_generation(tmp_path, writer, checker=None, seed=0, **options):
    backends = [
        create_backend(MODEL, ModelConfig(server=server.url))
        for server in (writer, checker or writer)
    ]
    context = RunContext(RunDirectory(tmp_path / "run"), seed=seed)
    return generate_foils(*backends, write_corpus(tmp_path), FoilsConfig(**options), context)


@pytest.mark.parametrize("bias", [0, 5, -5])
def test_generate_foils_accepts_only_valid_foil_at_any_checker_bias(tmp_path, bias):
    with make_foil_server(bias) as server:
        foils, task = run_generation(tmp_path, server)

    assert (foils.instances, foils.checked, foils.accepted) == (4, 3, 1)
    assert {attempt.foil: attempt.rejected for attempt in foils.attempts} == {
        VALID_FOIL: None,
        "The loaves rise.": "only shortened or reordered",
        PARAPHRASE_FOIL: "may follow",
        UNGRAMMATICAL_FOIL: "may be ungrammatical",
    }
    assert sum(foils.rejections.values()) == 3
    assert foils.checker_auc == {"entailment": 1.0, "grammar": 1.0}
    assert [(trial.label, trial.family, trial.fields["labelled_by"]) for trial in task.trials] == [
        (True, None, "Reasoning-Flow"),
        (False, "minimal", MODEL),
    ]
    assert task.get_column("candidate") == [VALID_FOIL.replace(" not", ""), VALID_FOIL]


def test_generate_foils_rejects_weak_checker_and_reuses_cached_foils(tmp_path):
    with make_foil_server(bias=-5, separation=0) as writer, make_foil_server() as checker:
        with expect_error("entailment", "0.50", parameter="checker"):
            run_generation(tmp_path, writer)
        writer.generations.clear()
        first_result = run_generation(tmp_path, writer, checker)
        assert first_result[0].accepted == 1
        assert not any("Conclusion:" in call.prompt for call in checker.generations)

        checker.generations.clear()
        assert run_generation(tmp_path, writer, checker) == first_result
        assert writer.generations == checker.generations == []


@pytest.mark.parametrize("seed", range(4))
def test_limit_covers_every_structure_first(tmp_path, seed):
    with make_foil_server() as server:
        short_attempts, long_attempts = (
            run_generation(tmp_path, server, limit=limit, seed=seed)[0].attempts for limit in (2, 3)
        )
    assert {attempt.id.split("-")[0] for attempt in short_attempts} == {"both", "some"}
    assert [attempt.id for attempt in long_attempts[:2]] == [
        attempt.id for attempt in short_attempts
    ]


def test_foils_config_rejects_limit_below_one(tmp_path):
    with make_foil_server() as server, expect_error(0, parameter="limit"):
        run_generation(tmp_path, server, limit=0)
