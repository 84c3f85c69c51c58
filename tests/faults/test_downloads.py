"""Every failed download raises one ResourceError, whatever the HTTP stack raised."""

import json
import shutil
import time

import httpx2
import pytest
from support.errors import expect_error
from support.tiny_models import make_tiny_model, save_tiny_model

import yeasayer
from yeasayer.backends.huggingface.entailment import EntailmentBackend
from yeasayer.backends.huggingface.text_encoder import TextEncoder
from yeasayer.core.errors import ResourceError, format_download_failure

REPOSITORY = "owner/name"
COMMIT = "0" * 40
ROWS = [{"claim": f"Claim {index}", "label": index % 2} for index in range(4)]
DOWNLOADS = {
    "model": lambda: yeasayer.collect(REPOSITORY, ROWS, controls=False, progress=False),
    "encoder": lambda: TextEncoder(REPOSITORY),
    "entailment": lambda: EntailmentBackend(REPOSITORY),
    "data set": lambda: yeasayer.load_task(REPOSITORY),
    "corpus": lambda: yeasayer.load_task("reasoning-flow"),
}


@pytest.fixture
def fail_requests(tmp_path, monkeypatch):
    """Empty the Hub cache, and return a function that makes every HTTP request raise `error`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)

    def set_error(error):
        def handle_request(transport, request):
            raise error

        monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", handle_request)

    return set_error


def assert_download_fails(download):
    with expect_error("HF_TOKEN", error_class=ResourceError) as caught:
        download()
    [message] = str(caught.value).splitlines()
    assert REPOSITORY in message or "Reasoning-Flow" in message


@pytest.mark.parametrize("error_class", [OverflowError, httpx2.ConnectError])
@pytest.mark.parametrize("resource", DOWNLOADS)
def test_download_raises_resource_error_when_transport_fails(resource, error_class, fail_requests):
    fail_requests(error_class("first line\nsecond line"))
    assert_download_fails(DOWNLOADS[resource])


@pytest.mark.parametrize("filename", ["tokenizer.json", "model.safetensors"])
def test_download_raises_resource_error_when_one_file_is_not_cached(
    filename, tmp_path, fail_requests
):
    repository = tmp_path / "cache" / "models--owner--name"
    snapshot = repository / "snapshots" / COMMIT
    shutil.copytree(save_tiny_model(tmp_path / "model", make_tiny_model()), snapshot)
    (snapshot / filename).unlink()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    # The Hub client records optional files that the repository lacks, and does not ask again.
    (no_exist_directory := repository / ".no_exist" / COMMIT).mkdir(parents=True)
    for name in ("tokenizer.model", "added_tokens.json", "special_tokens_map.json"):
        (no_exist_directory / name).touch()
    fail_requests(RuntimeError("connection lost"))
    assert_download_fails(DOWNLOADS["model"])


def test_collect_raises_permanent_error_when_local_model_is_corrupt(tmp_path):
    model = save_tiny_model(tmp_path, make_tiny_model())
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": 1}))
    with expect_error(tmp_path.name) as caught:
        yeasayer.collect(model, ROWS, controls=False, progress=False)
    assert not isinstance(caught.value, ResourceError)


def test_format_download_failure_omits_credentials_and_signed_queries():
    error = OSError("403 for 'https://me:secret@hub.test/file?signature=secret'")
    message = format_download_failure("the model", error)
    assert "OSError: 403 for 'https://hub.test/file'" in message
    assert "secret" not in message
