"""An unchanged file is hashed once, and a cached digest is never stale."""

import hashlib
import os
import time
from unittest import mock

import pytest

from yeasayer.backends.huggingface import digest_cache
from yeasayer.backends.huggingface.digest_cache import get_file_digest


@pytest.fixture(name="path")
def write_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(digest_cache, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(digest_cache, "MIN_FILE_AGE_SECONDS", -1)
    monkeypatch.setattr(digest_cache, "user_cache_path", lambda _: tmp_path / "cache")
    (path := tmp_path / "model.safetensors").write_bytes(b"first")
    return path


def count_reads(path):
    """Return how often two calls hash `path`. Both must return the digest of its content."""
    with mock.patch.object(hashlib, "file_digest", wraps=hashlib.file_digest) as file_digest:
        for _ in range(2):
            assert get_file_digest(path) == hashlib.sha256(path.read_bytes()).hexdigest()
    return file_digest.call_count


def test_file_is_hashed_again_after_a_write_that_keeps_size_and_mtime(path):
    assert count_reads(path) == 1
    status = path.stat()
    time.sleep(0.02)  # One tick of the file system's clock, as MIN_FILE_AGE_SECONDS ensures.
    path.write_bytes(b"other")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert count_reads(path) == 1


def test_digest_of_a_recently_written_file_is_not_cached(path, monkeypatch):
    monkeypatch.setattr(digest_cache, "MIN_FILE_AGE_SECONDS", 3600)
    assert count_reads(path) == 2


@pytest.mark.parametrize("content", [b"", b"abc", b"\xff"])
def test_damaged_entry_is_replaced(path, content):
    get_file_digest(path)
    [entry] = path.parent.glob("cache/digests/*")
    entry.write_bytes(content)
    assert count_reads(path) == 1


def test_unwritable_cache_directory_is_ignored(path):
    (path.parent / "cache").touch()
    assert count_reads(path) == 2
