"""A command's configs reach every stage of its run, and its private record."""

import pytest
from support.qa_outputs import make_one_word_model, save_entailment_model
from support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model

import yeasayer
from yeasayer.backends.huggingface.entailment import EntailmentBackend
from yeasayer.backends.huggingface.text_encoder import TextEncoder
from yeasayer.probes import device
from yeasayer.storage.run_record import read_run_record

QUESTIONS = [
    {"question": f"Is {index} in?", "answer": ["Yes", "No"][index % 2]} for index in range(60)
]


@pytest.fixture(scope="module", name="model_paths")
def save_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return {
        "model": save_tiny_model(directory / "model", make_one_word_model()),
        "encoder": save_tiny_model(
            directory / "encoder", make_tiny_model(), make_tiny_tokenizer(None)
        ),
        "entailment": save_entailment_model(directory / "entailment"),
    }


@pytest.fixture(name="devices")
def record_devices(monkeypatch):
    """Record the device of each auxiliary model, and of the probes."""
    recorded_devices = {"probes": set()}

    def record_device(backend_class):
        initialize = backend_class.__init__

        def initialize_and_record(self, *arguments, device=None):
            recorded_devices[backend_class] = device
            initialize(self, *arguments, device=device)

        monkeypatch.setattr(backend_class, "__init__", initialize_and_record)

    record_device(TextEncoder)
    record_device(EntailmentBackend)
    create_executor = device.ThreadPoolExecutor

    def create_executor_and_record(*arguments, initargs, **keywords):
        recorded_devices["probes"].update(initargs)
        return create_executor(*arguments, initargs=initargs, **keywords)

    monkeypatch.setattr(device, "ThreadPoolExecutor", create_executor_and_record)
    return recorded_devices


def test_audit_passes_device_to_encoder_and_probes(model_paths, devices):
    options = {"encoder": model_paths["encoder"], "limit": 48, "max_new_tokens": 1}
    yeasayer.audit(model_paths["model"], "facts", device="cpu", progress=False, **options)
    assert devices == {TextEncoder: "cpu", "probes": {"cpu"}}


def test_qa_passes_device_to_auxiliary_models_and_probes(model_paths, devices):
    yeasayer.qa(questions=QUESTIONS, device="cpu", progress=False, **model_paths)
    assert devices == {TextEncoder: "cpu", EntailmentBackend: "cpu", "probes": {"cpu"}}


def test_analyze_updates_configs_in_run_record(model_paths, tmp_path):
    options = {"limit": 48, "states": False, "max_new_tokens": 0, "repairs": "margins"}
    yeasayer.collect(model_paths["model"], "facts", out=tmp_path, progress=False, **options)
    collect_configs = read_run_record(tmp_path).configs
    assert (collect_configs["data"]["limit"], collect_configs["data"]["seed"]) == (48, 0)
    assert (collect_configs["inference"]["states"], collect_configs["model"]["format"]) == (
        False,
        "auto",
    )

    result = yeasayer.analyze(tmp_path, base_rate=0.3, out=tmp_path, progress=False)
    analyze_configs = read_run_record(tmp_path).configs
    assert analyze_configs["analysis"]["base_rate"] == 0.3
    assert analyze_configs.items() >= collect_configs.items()
    assert "configs" not in result.to_dict()
