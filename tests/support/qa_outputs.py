"""Open-ended answers with synthetic signals, and tiny answering and entailment models."""

import numpy as np
import polars as pl
import torch
from support.tiny_models import (
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)
from transformers import AutoModelForSequenceClassification

from yeasayer.commands.qa.analysis.replies import QaOutputs, grade_replies, select_candidates
from yeasayer.commands.qa.questions import load_questions
from yeasayer.commands.qa.semantic_clusters import add_semantic_clusters
from yeasayer.core.arrays import ArrayHiddenStates
from yeasayer.core.progress import Progress

POSITIONS = ("exact_answer", "last_answer", "last_question", "verification")
SAMPLE_COUNT = 6


def make_synthetic_qa_outputs(*signals, question_count=300, correct_fraction=0.5, seed=0):
    """Build outputs in which only the named `signals` correlate with correctness.

    A position name: the states at that position. "p_true", "likelihood": that output. "length":
    correct answers are shorter, and the states encode the length. "consistency": samples agree if
    the greedy reply is correct, and the question's state encodes that. "topic": the question's
    words predict correctness, and its state encodes them. "difficulty": every state encodes whether
    the greedy reply is correct.
    """
    rng = np.random.default_rng(seed)
    greedy_correct_mask = rng.random(question_count) < correct_fraction
    topics = greedy_correct_mask if "topic" in signals else rng.random(question_count) < 0.5
    task = load_questions(
        [
            {"question": f"Name {'river' if topic else 'comet'} {index}?", "answer": f"w{index}x0"}
            for index, topic in enumerate(topics)
        ]
    )
    trial, sample = np.divmod(np.arange(question_count * (SAMPLE_COUNT + 1)), SAMPLE_COUNT + 1)
    # Each question has three possible answers, of which the first is correct.
    choice = rng.integers(3, size=len(trial))
    choice[sample == 0] = np.where(greedy_correct_mask, 0, rng.integers(1, 3, size=question_count))
    if "consistency" in signals:
        choice[greedy_correct_mask[trial] & (rng.random(len(trial)) < 0.97)] = 0
    correct_mask = choice == 0
    padding_mask = (rng.random(len(trial)) < np.where(correct_mask, 0.05, 0.95)) & (
        "length" in signals
    )
    texts = [
        f"{'I think that the answer is ' * int(is_padded)}w{trial_index}x{answer_index}"
        for trial_index, answer_index, is_padded in zip(trial, choice, padding_mask, strict=True)
    ]
    likelihood = rng.normal(-6, 1, len(trial)) + 3 * correct_mask * ("likelihood" in signals)
    replies = pl.DataFrame(
        {"trial": trial, "sample": sample, "reply": texts, "cut_off": False, "tokens": 2}
    ).with_columns(log_probability=likelihood, least_log_probability=0.7 * likelihood)
    replies = add_semantic_clusters(None, task, grade_replies(task, replies), None, Progress())
    return _simulate_outputs(task, replies, signals, greedy_correct_mask, rng)


def _simulate_outputs(task, replies, signals, greedy_correct_mask, rng):
    candidate_rows = select_candidates(replies)
    correct_mask, trial = candidate_rows["strict"].to_numpy(), candidate_rows["trial"].to_numpy()
    states = {position: rng.normal(size=(len(candidate_rows), 2, 4)) for position in POSITIONS}
    states["last_question"] = rng.normal(size=(len(greedy_correct_mask), 2, 4))[trial]
    for position, position_states in states.items():
        signal = correct_mask * (position in signals) + greedy_correct_mask[trial] * (
            "difficulty" in signals
        )
        if position == "last_question":
            signal += greedy_correct_mask[trial] * ("consistency" in signals or "topic" in signals)
        elif "length" in signals:
            signal += candidate_rows["reply"].str.len_chars().to_numpy() < 20
        position_states[:, 1, 0] += 4 * signal
    return QaOutputs(
        task,
        replies,
        margins=rng.normal(size=len(candidate_rows)) + 3 * correct_mask * ("p_true" in signals),
        states={
            position: ArrayHiddenStates(position_states)
            for position, position_states in states.items()
        },
        encoded_replies=rng.normal(size=(len(candidate_rows), 3)),
        encoded_questions=rng.normal(size=(len(greedy_correct_mask), 3)),
        models={"source": {"model": "planted"}},
        max_new_tokens=16,
    )


def make_one_word_model():
    """Build a model that replies Yes or No, depending on the question, and then ends its turn."""
    model, tokenizer = make_answering_model(), make_tiny_tokenizer()
    yes_id, no_id = tokenizer.convert_tokens_to_ids(["Yes", "No"])
    with torch.no_grad():
        model.get_input_embeddings().weight[[yes_id, no_id], 0] = 100.0
        model.lm_head.weight[no_id] = (
            model.lm_head.weight[yes_id] + 0.2 * model.lm_head.weight[no_id]
        )
        model.lm_head.weight[tokenizer.eos_token_id, 0] = 5.0
    return model


def save_entailment_model(model_directory, labels=("neutral", "ENTAILMENT", "contradiction")):
    config = make_tiny_model(id2label=dict(enumerate(labels))).config
    return save_tiny_model(model_directory, AutoModelForSequenceClassification.from_config(config))
