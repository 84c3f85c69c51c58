import platform
from pathlib import Path

import pytest
from hypothesis import settings

from yeasayer.backends.huggingface import digest_cache
from yeasayer.reporting import drawing

# A deadline would make a test depend on the machine's load.
settings.register_profile("untimed", settings.default, deadline=None)
settings.load_profile("untimed")

# These tests save many runs and read no chart. Rendering the charts would double their time.
CHARTLESS_TESTS = (
    *("commands/estimate", "commands/export", "commands/judge", "commands/serve"),
    *("commands/audit/test_recommendation", "commands/audit/test_run"),
    *("backends/huggingface", "inference", "logs", "repairs"),
)


class RayModule(pytest.Module):
    """A test module that is skipped, before its imports run, where Ray is not installed."""

    def collect(self):
        pytest.importorskip("ray")
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.parent.name == "ray_cluster":
        return RayModule.from_parent(parent, path=module_path)
    return None


@pytest.fixture(autouse=True, scope="module")
def skip_chart_rendering(request):
    path = request.path.relative_to(Path(__file__).parent).as_posix()
    with pytest.MonkeyPatch.context() as monkeypatch:
        if path.startswith(CHARTLESS_TESTS):
            monkeypatch.setattr(drawing._RENDERER, "render_chart", lambda *_: b"<svg></svg>")
            monkeypatch.setattr(drawing, "set_text_lengths", lambda svg, _: svg)
        yield


@pytest.fixture(params=["default", "onednn"])
def matmul_backend(request, monkeypatch):
    """Run the test with each matmul backend, because the processor determines the default."""
    if request.param == "onednn" and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("needs an x86 processor")
    monkeypatch.setattr("yeasayer.kernels.onednn.IS_FASTER", request.param == "onednn")


@pytest.fixture(autouse=True, scope="session")
def isolate_digest_cache(tmp_path_factory):
    """Keep the digests of the tests' models out of the user's cache directory."""
    directory = tmp_path_factory.mktemp("digests")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(digest_cache, "user_cache_path", lambda _: directory)
        yield
