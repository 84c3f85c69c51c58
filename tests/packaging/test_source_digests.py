"""Digests that select source files by path must fail when those files move."""

import pytest

from yeasayer.backends.ray_cluster import worker
from yeasayer.commands.replicate import completion


def test_worker_version_raises_when_one_pattern_matches_nothing(monkeypatch):
    assert "+" in worker.get_code_version()
    monkeypatch.setattr(worker, "_SOURCE_PATTERNS", ("core/*.py", "moved/**/*.py"))
    with pytest.raises(FileNotFoundError, match="moved"):
        worker.get_code_version()


@pytest.mark.parametrize("filenames", [[], ["audit.py"], ["replicate.py"]])
def test_study_code_digest_raises_when_a_selection_is_empty(filenames, tmp_path, monkeypatch):
    assert len(completion.compute_source_digest()) == 64
    for filename in filenames:
        (tmp_path / filename).touch()
    monkeypatch.setattr(completion, "_SOURCE_ROOT", tmp_path)
    with pytest.raises(FileNotFoundError, match="replicat"):
        completion.compute_source_digest.__wrapped__()
