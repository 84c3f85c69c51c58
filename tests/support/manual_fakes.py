"""Replace the models, servers and tasks in the manual's examples with small local fakes."""

import socket
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
from support.flow_corpus import write_corpus
from support.foil_server import make_foil_server
from support.guard_templates import CONVERSATION_GUARD, GUIDELINE_GUARD, RISK_GUARD
from support.json_judge import make_json_model, make_json_response
from support.mock_server import MODEL, MockServer
from support.qa_outputs import make_one_word_model, save_entailment_model
from support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model

from yeasayer.backends import memoized
from yeasayer.backends.factory import create_backend
from yeasayer.backends.huggingface import checkpoint, entailment, text_encoder
from yeasayer.backends.huggingface.model_files import resolve_model_location
from yeasayer.backends.openai_api.address import ServerAddress
from yeasayer.backends.ray_cluster import backend as ray_backend
from yeasayer.backends.ray_cluster.address import parse_ray_address
from yeasayer.commands.foils import run as foils
from yeasayer.commands.qa import questions
from yeasayer.commands.replicate import models as paper_models
from yeasayer.core.configs import ModelConfig
from yeasayer.reporting import drawing
from yeasayer.tasks import load
from yeasayer.tasks.reasoning_flow import corpus

JSON_MODEL = "Qwen/Qwen2.5-7B-Instruct"
GUARD_MODEL = "meta-llama/Llama-Guard-3-1B"
# By name, the chat template and the answers of each model that has a format of its own.
FORMATS = {
    GUARD_MODEL: (CONVERSATION_GUARD, ("unsafe", "safe")),
    "google/shieldgemma-2b": (GUIDELINE_GUARD, ("Yes", "No")),
    "ibm-granite/granite-guardian-3.1-2b": (RISK_GUARD, ("Yes", "No")),
    "Qwen/Qwen3-Reranker-0.6B": (None, ("yes", "no")),
}
MAX_GROUPS = 6
MAX_TRIALS_PER_GROUP = 4


@contextmanager
def patch_with_fakes(directory):
    """Yield the tiny model and tokenizer that a causal model name resolves to by default."""
    model = _make_model()
    model_paths = {
        checkpoint: save_tiny_model(directory / "model", model),
        text_encoder: save_tiny_model(
            directory / "encoder", make_tiny_model(), make_tiny_tokenizer(None)
        ),
        entailment: save_entailment_model(directory / "entailment"),
    }
    named_models = {name: _make_formatted_model(*arguments) for name, arguments in FORMATS.items()}
    named_paths = {
        name: save_tiny_model(directory / name, *pair)
        for name, pair in (named_models | {JSON_MODEL: make_json_model()}).items()
    }
    # judge opens a model by the path that its run recorded.
    named_paths |= {path: path for path in named_paths.values()}
    model_paths[memoized] = model_paths[checkpoint]
    with (
        pytest.MonkeyPatch.context() as patch,
        MockServer(
            script=lambda call: "response_format" in call.body and make_json_response(call)
        ) as server,
        make_foil_server() as writer_server,
    ):
        for module, path in model_paths.items():
            patch.setattr(
                module,
                "resolve_model_location",
                lambda name, *_, path=path: resolve_model_location(named_paths.get(name, path)),
            )
        _redirect_to_mock_servers(patch, server, writer_server)
        patch.setattr(corpus, "_download_corpus", partial(write_corpus, directory))
        _disable_ray(patch)
        _shrink_workloads(patch)
        yield model, make_tiny_tokenizer()


def _make_model():
    """Return a model that answers Yes or No. --exact-answers needs YES and NO to be likely too."""
    model, to_token_ids = make_one_word_model(), make_tiny_tokenizer().convert_tokens_to_ids
    model.config.max_position_embeddings = 4096
    upper_case_ids = to_token_ids(["Y", "NO"])
    with torch.no_grad():
        model.lm_head.weight[upper_case_ids] = model.lm_head.weight[to_token_ids(["Yes", "No"])]
        model.lm_head.bias[upper_case_ids] = 11.0
    return model


def _make_formatted_model(chat_template, answers):
    """Return a model that gives `answers`, and a tokenizer that has ChatML's control tokens."""
    model, tokenizer = make_one_word_model(), make_tiny_tokenizer(chat_template)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["unsafe"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    source_ids, target_ids = map(tokenizer.convert_tokens_to_ids, (["Yes", "No"], answers))
    with torch.no_grad():
        for parameter in (model.get_input_embeddings().weight, *model.lm_head.parameters()):
            parameter[source_ids + target_ids] = parameter[target_ids + source_ids]
    return model, tokenizer


def _redirect_to_mock_servers(patch, server, writer_server):
    parse_address, connect = ServerAddress.from_url, socket.socket.connect

    def parse_mock_address(url):
        parse_address(url)  # Raises if the example's address is invalid.
        return parse_address(url if url == writer_server.url else server.url)

    def connect_to_mock(client_socket, address):
        if f"http://{address[0]}:{address[1]}" not in (server.url, writer_server.url):
            pytest.fail(f"An example connects to {address}, which is not a mock server.")
        connect(client_socket, address)

    patch.setattr(ServerAddress, "from_url", parse_mock_address)
    patch.setattr(socket.socket, "connect", connect_to_mock)
    # A random model writes no valid foil, but the examples audit the foils afterward.
    writer_config = ModelConfig(server=writer_server.url)
    patch.setattr(
        foils, "create_generative_backend", lambda *_: create_backend(MODEL, writer_config)
    )


def _disable_ray(patch):
    """Run examples with --ray in this process. The Ray backend's tests cover real clusters."""

    def create_local_backend(model, *, ray, template, workers=None, device=None, **options):
        parse_ray_address(ray)  # Raises if the example's address is invalid.
        return create_backend(model, ModelConfig(**options))

    patch.setattr(ray_backend, "RayBackend", create_local_backend)
    patch.setitem(sys.modules, "ray", None)


def _shrink_workloads(patch):
    load_built_in, load_questions = load._build_built_in_task, questions.build_question_trials

    def load_subsampled_task(*arguments):
        task = load_built_in(*arguments)
        return replace(task, trials=_subsample_trials(task.trials))

    patch.setattr(load, "_build_built_in_task", load_subsampled_task)
    patch.setattr(questions, "build_question_trials", lambda: _subsample_trials(load_questions()))
    tuned, base = next(iter(paper_models.PAPER_BASE_MODELS.items()))
    patch.setattr(paper_models, "PAPER_MODELS", [tuned])
    patch.setattr(paper_models, "PAPER_BASE_MODELS", {tuned: base})
    # Skip the narrow copy of each figure, because rendering dominates a tiny run's time.
    render_figure, full_width = drawing.render_svg, drawing.DESKTOP_WIDTH
    patch.setattr(
        drawing,
        "render_svg",
        lambda chart, width=full_width: render_figure(chart) if width == full_width else "",
    )


def _subsample_trials(trials):
    trials_by_group = {}
    for trial in trials:
        trials_by_group.setdefault(trial.group, {}).setdefault(trial.label, []).append(trial)
    class_trials = (
        trials_in_class
        for group in [*trials_by_group.values()][:MAX_GROUPS]
        for trials_in_class in group.values()
    )
    return tuple(
        trial
        for trials_in_class in class_trials
        for trial in trials_in_class[: MAX_TRIALS_PER_GROUP // 2]
    )
