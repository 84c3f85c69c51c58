"""Hypothesis strategies that several test modules share."""

from hypothesis import strategies as st

from yeasayer.backends.huggingface.scheduler import SchedulerConfig

# Two letters make common prefixes and duplicates likely.
OVERLAPPING_TEXTS = st.lists(st.text("ab ", min_size=1, max_size=12), min_size=1, max_size=6)


def build_scheduler_configs(max_kv_cache_size):
    return st.builds(
        SchedulerConfig,
        max_num_batched_tokens=st.integers(1, 40),
        attention_block_size=st.integers(1, 12),
        kv_cache_size=st.integers(1, max_kv_cache_size),
        max_num_seqs=st.integers(1, 5),
        state_cache_size=st.integers(1, 8),
    )
