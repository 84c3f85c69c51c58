import random
from collections import Counter, defaultdict

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.tasks.blocks import generate_balanced_claims


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=10, max_size=80), st.integers(2, 5), st.integers())
def test_balanced_claims_blocks_are_closed_and_foils_are_false(answers, block_size, seed):
    assume(max(Counter(answers).values()) <= len(answers) // block_size)
    true_answers = dict(enumerate(answers))
    claims = generate_balanced_claims(true_answers, block_size, random.Random(seed))

    assert all(claim.label == (true_answers[claim.subject] == claim.answer) for claim in claims)
    assert sorted(claim.subject for claim in claims if claim.label) == list(true_answers)
    blocks = defaultdict(lambda: {True: [], False: []})
    for claim in claims:
        blocks[claim.block][claim.label].append(claim)
    for block in blocks.values():
        assert block_size <= len(block[True]) < 2 * block_size
        assert Counter(claim.answer for claim in block[True]) == Counter(
            claim.answer for claim in block[False]
        )
        assert Counter(claim.subject for claim in block[True]) == Counter(
            claim.subject for claim in block[False]
        )


@pytest.mark.parametrize(("answers", "block_size"), [("aaab", 2), ("ab", 3), ("abc", 1)])
def test_balanced_claims_raises_when_blocks_cannot_be_filled(answers, block_size):
    with expect_error(f"block_size={block_size}", error_class=ValueError):
        generate_balanced_claims(dict(enumerate(answers)), block_size, random.Random(0))
