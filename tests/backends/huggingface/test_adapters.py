"""PEFT adapters give the outputs of `PeftModel.forward`, in every fast path."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.errors import expect_error
from support.reference_model import assert_matches_reference, run_backend
from support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model

from yeasayer.backends.factory import create_backend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.core.answers import Answers
from yeasayer.core.configs import ModelConfig
from yeasayer.core.request import Request

REQUESTS = [
    Request(f"Is this statement true? {text}", Answers(), states=True, max_new_tokens=2)
    for text in ("1 < 2", "The capital")
]
LORA = {"r": 2, "lora_alpha": 1, "task_type": "CAUSAL_LM"}
ADAPTER_CONFIGS = {
    "all-linear": peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5, **LORA),
    "half-of-mlp": peft.LoraConfig(target_modules=["up_proj"], **LORA),
    "dora": peft.LoraConfig(target_modules=["q_proj", "gate_proj"], use_dora=True, **LORA),
    "adapted-head": peft.LoraConfig(target_modules=["lm_head", "embed_tokens"], **LORA),
    "saved-head": peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"], **LORA),
    "adalora": peft.AdaLoraConfig(target_modules=["v_proj"], total_step=10),
    "ia3": peft.IA3Config(),
    "loha": peft.LoHaConfig(target_modules=["v_proj"]),
    "lokr": peft.LoKrConfig(target_modules=["v_proj"]),
    "oft": peft.OFTConfig(target_modules=["v_proj"], oft_block_size=4),
    "vera": peft.VeraConfig(target_modules=["v_proj"], r=4),
    "ln-tuning": peft.LNTuningConfig(),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(directory, config_name="all-linear", model=None):
    """Save a base model and a random adapter in `directory`, and return the `PeftModel`."""
    model = model or make_tiny_model()
    model.name_or_path = save_tiny_model(directory / "base", model)
    peft_model = peft.get_peft_model(model.float(), copy.deepcopy(ADAPTER_CONFIGS[config_name]))
    with torch.no_grad():
        for parameter in peft_model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.2 * torch.randn_like(parameter))
    peft_model.save_pretrained(directory / "adapter")
    return peft_model.eval()


def assert_matches_peft(backend, peft_model):
    for request, output in zip(REQUESTS, run_backend(backend, REQUESTS), strict=True):
        assert_matches_reference(peft_model, make_tiny_tokenizer(), request, output)


@pytest.mark.parametrize("config_name", ADAPTER_CONFIGS)
def test_adapter_matches_peft_with_prefix_cache(config_name, tmp_path):
    peft_model = save_adapter(tmp_path, config_name)
    for source in (tmp_path / "adapter", (peft_model, make_tiny_tokenizer())):
        backend = create_backend(source)
        assert_matches_peft(backend, peft_model)
        assert backend.uses_prefix_cache
    with pytest.raises(AssertionError):
        assert_matches_peft(create_backend(tmp_path / "base"), peft_model)


@pytest.mark.parametrize("model_type", ["lfm2", "bloom"])
def test_adapter_matches_peft_with_recurrent_state_or_static_batches(model_type, tmp_path):
    peft_model = save_adapter(tmp_path, model=make_tiny_model(model_type))
    assert_matches_peft(create_backend(tmp_path / "adapter"), peft_model)


@pytest.mark.parametrize("config_name", ["all-linear", "saved-head"])
def test_adapter_is_applied_when_base_stays_16_bit(config_name, tmp_path):
    base = make_tiny_model(initializer_range=0.1)
    for parameter in base.parameters():
        parameter.data = parameter.data.bfloat16()
    peft_model = save_adapter(tmp_path, config_name, base)
    backend = create_backend(tmp_path / "adapter", ModelConfig(dtype="float16-mixed"))
    backend.set_precision("float32")
    expected = run_backend(backend, REQUESTS)
    assert backend.checkpoint.model.dtype == torch.bfloat16
    if config_name == "all-linear":  # peft rounds a saved head to the base's dtype.
        assert_matches_peft(backend, peft_model)
    backend.set_precision("float16-mixed")
    for actual, reference in zip(run_backend(backend, REQUESTS), expected, strict=True):
        assert actual.log_positive == pytest.approx(reference.log_positive, abs=0.02)


def test_loaded_peft_model_is_not_modified(tmp_path):
    peft_model, tokenizer = save_adapter(tmp_path).train(), make_tiny_tokenizer()
    revision = LoadedCheckpoint(peft_model, tokenizer).revision
    # transformers installs its own hooks in the first pass that returns hidden states.
    peft_model(torch.tensor([[0]]), output_hidden_states=True)
    attributes = [set(vars(module)) for module in peft_model.modules()]
    run_backend(create_backend((peft_model, tokenizer)), REQUESTS)
    assert all(module.training for module in peft_model.modules())
    assert [set(vars(module)) for module in peft_model.modules()] == attributes
    assert LoadedCheckpoint(peft_model, tokenizer).revision == revision


def test_loaded_revision_covers_adapter_state(tmp_path):
    peft_model, tokenizer = save_adapter(tmp_path), make_tiny_tokenizer()
    peft_model.add_adapter("other", copy.deepcopy(ADAPTER_CONFIGS["half-of-mlp"]))
    revisions = [LoadedCheckpoint(peft_model, tokenizer).revision]
    with peft_model.disable_adapter():
        revisions.append(LoadedCheckpoint(peft_model, tokenizer).revision)
    with peft.helpers.rescale_adapter_scale(peft_model, 0.5):
        revisions.append(LoadedCheckpoint(peft_model, tokenizer).revision)
    peft_model.set_adapter("other")
    revisions.append(LoadedCheckpoint(peft_model, tokenizer).revision)
    assert len(set(revisions)) == 4


def test_revision_covers_adapter_and_base(tmp_path):
    save_adapter(tmp_path)
    revisions = [Checkpoint(str(tmp_path / "adapter")).revision]
    for path in (
        tmp_path / "base/model.safetensors",
        tmp_path / "adapter/adapter_model.safetensors",
    ):
        save_file({key: 2 * tensor for key, tensor in load_file(path).items()}, path)
        revisions.append(Checkpoint(str(tmp_path / "adapter")).revision)
    assert len(set(revisions)) == 3


def update_adapter_config(directory, **settings):
    path = directory / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_hub_adapter_revision_pins_both_commits(tmp_path, monkeypatch):
    def add_snapshot(name, commit):
        repository = tmp_path / f"hub/models--owner--{name}"
        shutil.copytree(tmp_path / name, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    peft_model = save_adapter(tmp_path)
    update_adapter_config(tmp_path, base_model_name_or_path="owner/base")
    add_snapshot("adapter", "a" * 40)
    add_snapshot("base", "b" * 40)
    revision = Checkpoint("owner/adapter").revision
    assert revision == f"{'a' * 40}+{'b' * 40}"
    save_tiny_model(tmp_path / "base", make_tiny_model(seed=1))
    add_snapshot("base", "c" * 40)
    assert Checkpoint("owner/adapter").revision != revision
    assert_matches_peft(create_backend("owner/adapter", ModelConfig(revision=revision)), peft_model)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"target_modules": ["q_proj"]}, "unexpected"),
    ],
)
def test_unusable_adapter_is_rejected(settings, expected, tmp_path):
    save_adapter(tmp_path)
    update_adapter_config(tmp_path, **settings)
    with expect_error(expected):
        run_backend(create_backend(tmp_path / "adapter"), REQUESTS)


def test_pickled_adapter_is_not_loaded(tmp_path):
    save_adapter(tmp_path).save_pretrained(tmp_path / "adapter", safe_serialization=False)
    Path(tmp_path, "adapter/adapter_model.safetensors").unlink()
    with expect_error("adapter_model.safetensors"):
        run_backend(create_backend(tmp_path / "adapter"), REQUESTS)


def test_loaded_prompt_tuning_model_is_rejected():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with expect_error("PROMPT_TUNING"):
        create_backend((peft.get_peft_model(make_tiny_model(), config), make_tiny_tokenizer()))


def test_adapter_error_names_missing_package(tmp_path, monkeypatch):
    save_adapter(tmp_path)
    monkeypatch.setattr("yeasayer.backends.huggingface.adapters.find_spec", lambda _: None)
    with expect_error("pip install peft"):
        create_backend(tmp_path / "adapter")
