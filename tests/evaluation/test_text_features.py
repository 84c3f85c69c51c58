import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import HashingVectorizer

from yeasayer.evaluation.text_features import hash_ngrams


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text() | st.text("abİß -?\n"), min_size=1, max_size=4))
@example(["", "Is -3 > 2? is -3", "ΣΊΣΥΦΟΣ 東京 🙂"])
def test_hash_ngrams_matches_hashing_vectorizer_of_saved_classifiers(texts):
    expected = HashingVectorizer(
        token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), binary=True, alternate_sign=False
    ).transform(texts)

    actual = hash_ngrams(texts)

    assert actual.shape == expected.shape
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
