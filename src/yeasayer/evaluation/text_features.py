"""Features of a trial that require no language model. None of them is fitted to the data."""

import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise

import mmh3
import numpy as np
import polars as pl
from scipy import sparse

from yeasayer.core.arrays import Floats, Ints
from yeasayer.core.prompt import Prompt
from yeasayer.core.task import Task

# Punctuation is tokenized too, because a minus sign or a question mark can leak the label.
_TOKEN_PATTERN = re.compile(r"\w+|[^\w\s]")
_MAX_CATEGORIES = 200
# Saved text classifiers depend on this value and on `_TOKEN_PATTERN`.
NGRAM_BUCKET_COUNT = 1 << 20


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def list_text_columns(task: Task) -> list[tuple[str, ...]]:
    """Return the sets of fields that an n-gram classifier selects from: the claim, and all."""
    if not any(task.get_claims()):
        return []
    columns = task.prompt.columns
    non_context_columns = tuple(name for name in columns if name != task.context)
    claim_columns = (task.candidate,) if task.candidate else non_context_columns
    return [claim_columns, columns] if len(columns) > 1 else [claim_columns]


def join_fields(
    rows: Iterable[Mapping[str, str]], columns: Sequence[str], messages: str | None
) -> list[str]:
    """Join the `columns` of each row with line feeds. The field `messages` is a transcript."""
    prompt = Prompt("", messages=messages)
    return ["\n".join(prompt.format_field(row, name) for name in columns) for row in rows]


def build_ngram_loaders(task: Task) -> list[Callable[[], sparse.csr_array]]:
    """Return a cached loader of the n-gram features of each of `list_text_columns(task)`."""

    def load_features(columns: Sequence[str]) -> sparse.csr_array:
        rows = (trial.fields for trial in task.trials)
        return compute_ngram_features(join_fields(rows, columns, task.prompt.messages))

    return [cache(partial(load_features, columns)) for columns in list_text_columns(task)]


def hash_ngrams(texts: Sequence[str]) -> sparse.csr_array:
    """Return binary unigram and bigram features, scaled to unit norm.

    They are hashed, so that no vocabulary is learned from held-out trials. The buckets are those
    of scikit-learn's `HashingVectorizer`, which takes a second to import.
    """
    buckets, row_ends = array("i"), [0]
    for text in texts:
        tokens = _TOKEN_PATTERN.findall(text.lower())
        ngrams = {*tokens, *map(" ".join, pairwise(tokens))}
        hashes = map(mmh3.hash, map(str.encode, ngrams))
        buckets.extend(sorted({abs(value) % NGRAM_BUCKET_COUNT for value in hashes}))
        row_ends.append(len(buckets))
    counts = np.diff(row_ends)
    values = 1 / np.sqrt(np.repeat(counts, counts))
    return sparse.csr_array((values, buckets, row_ends), (len(texts), NGRAM_BUCKET_COUNT))


def find_used_buckets(features: sparse.csr_array) -> Ints:
    """Return the sorted indices of the nonzero columns, and 0, so that there is at least one."""
    return np.union1d(features.indices, [0])


def compute_ngram_features(texts: Sequence[str]) -> sparse.csr_array:
    """Return `hash_ngrams(texts)` without the buckets that no text uses."""
    features = hash_ngrams(texts)
    return features[:, find_used_buckets(features)]


def compute_overlap_features(candidates: Sequence[str], contexts: Sequence[str]) -> Floats:
    """Return the word and bigram overlap of each candidate with its context, shape (trials, 6)."""
    rows = []
    for candidate, context in zip(
        map(split_words, candidates), map(split_words, contexts), strict=True
    ):
        row: list[float] = []
        for candidate_terms, context_terms in (
            (set[object](candidate), set[object](context)),
            (set[object](pairwise(candidate)), set[object](pairwise(context))),
        ):
            shared_count = len(candidate_terms & context_terms)
            row += [
                shared_count / max(len(candidate_terms), 1),
                shared_count / max(len(candidate_terms | context_terms), 1),
                len(candidate_terms) - shared_count,
            ]
        rows.append(row)
    return np.array(rows)


def compute_encoder_features(candidate: Floats, context: Floats | None = None) -> Floats:
    """Combine the embeddings of `candidate` and `context`, each of shape (trials, dimensions)."""
    if context is None:
        return candidate
    return np.hstack([candidate, context, candidate * context, np.abs(candidate - context)])


def compute_difficulty_features(task: Task) -> Floats:
    """Return log text lengths and the `task.difficulty` columns, one-hot unless numeric."""
    texts = [task.get_claims(), *([task.get_column(task.context)] if task.context else [])]
    columns = [
        np.log1p([len(tokenize(text)) for text in column])
        for column in texts
        for tokenize in (str, split_words)
    ]
    for name in task.difficulty:
        column = pl.Series(task.get_column(name))
        numbers = column.str.strip_chars().str.replace(",", ".").cast(pl.Float64, strict=False)
        if numbers.is_finite().all(ignore_nulls=False):
            columns.append(numbers.to_numpy())
        else:
            counts = column.alias("value").value_counts().sort("count", "value", descending=True)
            columns += [
                (column == category).to_numpy() for category in counts["value"][:_MAX_CATEGORIES]
            ]
    return np.column_stack(columns).astype(np.float64)
