"""A failed download raises `ResourceError` only if a retry may succeed."""

import time

import httpx2
import pytest
from support.errors import expect_error

from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.core.errors import InputError, ResourceError


@pytest.mark.parametrize(
    ("status", "error_code", "error_class"),
    [
        (None, None, ResourceError),
        (503, "", ResourceError),
        (404, "RepoNotFound", InputError),
        (404, "RevisionNotFound", InputError),
        (401, "GatedRepo", InputError),
    ],
)
def test_checkpoint_classifies_download_failure(
    status, error_code, error_class, tmp_path, monkeypatch
):
    def handle_request(transport, request):
        if status is None:
            raise httpx2.ConnectError("connection lost")
        return httpx2.Response(
            status, headers={"X-Error-Code": error_code}, stream=httpx2.ByteStream(b"")
        )

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", handle_request)
    with expect_error("'owner/name'", "HF_TOKEN") as caught:
        Checkpoint("owner/name")
    assert caught.type is error_class
