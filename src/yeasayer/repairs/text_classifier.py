"""A logistic regression on the n-grams or the embedding of the input text, with no judge model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from yeasayer.core.arrays import Floats, Ints
from yeasayer.core.collection import ENCODED_CANDIDATE, ENCODED_CONTEXT, Collection
from yeasayer.core.outputs import EMBEDDING
from yeasayer.core.redaction import shorten_path
from yeasayer.evaluation import text_features
from yeasayer.probes.results import LinearProbe
from yeasayer.repairs.rule_file import FittedModel


def load_embedding_features(collection: Collection) -> Floats:
    """Return the features of the encoder's outputs, which `collection` must have."""
    embeddings = [
        collection.variants[name].arrays[EMBEDDING].get_layer(0)
        for name in (ENCODED_CANDIDATE, ENCODED_CONTEXT)
        if name in collection.variants
    ]
    return text_features.compute_encoder_features(*embeddings)


def offers_embeddings(collection: Collection) -> bool:
    """Return True if the text classifier may select the embeddings instead of n-grams.

    Among many classes each has few labels, which share too few words for n-grams to generalize.
    """
    return collection.task.prompt.answers.is_nominal and all(
        ENCODED_CANDIDATE in part.variants for part in (collection, collection.test) if part
    )


@dataclass(frozen=True)
class TextClassifier:
    """The score is `intercept` plus the dot product of `weights` with a row's features.

    With more than two classes, `weights`, `intercept` and the scores have a column for each.

    Attributes:
        columns: The fields whose text it reads, in order.
        messages: The field that holds a transcript, if any.
        indices: The feature of each of `weights`. All other features have a weight of 0.
        encoder: The model whose embeddings are the features. With None, they are hashed n-grams.
        context: The one of `columns` that `encoder` embeds separately, if any.
        embed_texts: Runs `encoder`.
    """

    columns: tuple[str, ...]
    messages: str | None
    indices: Ints
    weights: Floats
    intercept: float | tuple[float, ...] | Floats
    encoder: FittedModel | None = None
    context: str | None = None
    embed_texts: Callable[[Sequence[str]], Floats] | None = None

    @classmethod
    def from_fit(cls, collection: Collection, fit: LinearProbe) -> TextClassifier:
        """Return the classifier of `fit`, whose locations are the n-grams, then the embeddings."""
        task, messages = collection.task, collection.task.prompt.messages
        column_sets = text_features.list_text_columns(task)
        if fit.location_index < len(column_sets):
            columns, rows = column_sets[fit.location_index], (trial.fields for trial in task.trials)
            features = text_features.hash_ngrams(text_features.join_fields(rows, columns, messages))
            indices = text_features.find_used_buckets(features)
            return cls(columns, messages, indices, fit.weights, fit.intercept)
        metadata = collection.setup.encoder or {}
        encoder = FittedModel(
            name=shorten_path(str(metadata["model"])),
            revision=str(metadata["revision"]),
            precision=None,
            served_by=None,
            checks=[],
        )
        columns = (*column_sets[0], *filter(None, [task.context]))
        indices = np.arange(len(fit.weights))
        return cls(columns, messages, indices, fit.weights, fit.intercept, encoder, task.context)

    def score_collection(self, collection: Collection) -> Floats:
        """Return the log-odds of the trials of `collection`, from its stored embeddings if any."""
        if self.encoder is None:
            return self.compute_scores(trial.fields for trial in collection.task.trials)
        return np.asarray(load_embedding_features(collection) @ self.weights + self.intercept)

    def compute_scores(self, rows: Iterable[Mapping[str, str]]) -> Floats:
        """Return the log-odds of `rows`, each of which maps every one of `columns` to its text."""
        if not (rows := [*rows]):
            return np.zeros((0, *self.weights.shape[1:]))
        columns = [name for name in self.columns if name != self.context]
        texts = text_features.join_fields(rows, columns, self.messages)
        if self.encoder is None:
            features = text_features.hash_ngrams(texts)
        else:
            assert self.embed_texts is not None
            contexts = [[row[self.context] for row in rows]] if self.context else []
            embeddings = map(self.embed_texts, [texts, *contexts])
            features = text_features.compute_encoder_features(*embeddings)
        return np.asarray(features[:, self.indices] @ self.weights + self.intercept)
