"""Results of a slow stage, which the next run in the same directory reuses."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from yeasayer.core.errors import ResourceError
from yeasayer.core.memo import Memo

_MAX_STORED_CHARACTERS = 32_000_000


class StageCache:
    """Maps the digests of a stage's inputs to its results. Only the entries in use are kept."""

    def __init__(self, stored_entries: dict[str, str]) -> None:
        self._stored_entries = stored_entries
        self.used_entries: dict[str, str] = {}
        self._character_count = 0

    def get_or_compute(self, key: str, compute: Callable[[], str]) -> str:
        if key in self.used_entries:
            return self.used_entries[key]
        value = self._stored_entries.get(key) or compute()
        if self._character_count + len(value) <= _MAX_STORED_CHARACTERS:
            self.used_entries[key] = value
            self._character_count += len(value)
        return value


_ACTIVE_CACHE: ContextVar[StageCache | None] = ContextVar("stage_cache", default=None)


def get_stage_cache() -> StageCache | None:
    return _ACTIVE_CACHE.get()


@contextmanager
def use_stage_cache(memo: Memo, stage_name: str, scope: str) -> Iterator[None]:
    """Activate the cache of `stage_name`. Entries that were stored in another `scope` are void."""
    memo_key = hashlib.sha256(stage_name.encode()).hexdigest()[:32]
    stored_entries = (memo.get_value(memo_key) or {}).get(scope, {})
    token = _ACTIVE_CACHE.set(cache := StageCache(stored_entries))
    try:
        yield
    finally:
        _ACTIVE_CACHE.reset(token)
    if cache.used_entries != stored_entries:
        # A full disk must not fail a stage that has succeeded.
        with suppress(ResourceError):
            memo.set_value(memo_key, {scope: cache.used_entries})
