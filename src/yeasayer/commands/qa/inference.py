"""Generate replies to open questions, then capture hidden states on those replies."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from yeasayer.backends.factory import create_entailment_backend
from yeasayer.commands.qa.analysis.replies import QaOutputs, grade_replies, select_candidates
from yeasayer.commands.qa.config import MAX_SAMPLES, QaConfig
from yeasayer.commands.qa.result import (
    EXACT_ANSWER,
    LAST_ANSWER,
    LAST_QUESTION,
    NO_ENTAILMENT,
    QUESTION,
    VERIFICATION,
)
from yeasayer.commands.qa.semantic_clusters import add_semantic_clusters
from yeasayer.core.answers import Answers
from yeasayer.core.collection import InferenceSettings
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import EMBEDDING, LAST_INPUT, LIKELIHOOD, Backend, OutputBatch
from yeasayer.core.prompt import DEFAULT_ANSWER_PREFIX
from yeasayer.core.request import Request
from yeasayer.core.task import Task
from yeasayer.inference.plan import InferencePlan
from yeasayer.inference.precision import select_precision
from yeasayer.storage.run_context import RunContext

MAX_REPLIES = 2_000_000
_FEW_SHOT_EXAMPLES = (
    ("Who painted the ceiling of the Sistine Chapel?", "Michelangelo"),
    ("How many legs do three spiders have?", "24"),
    ("Which ocean lies between Africa and Australia?", "Indian Ocean"),
)
# Every request scores two answers. Single-token answers add no inference cost.
_PLACEHOLDER_ANSWERS = Answers("A", "B", exact=True)
_VERIFICATION_INSTRUCTION = (
    "Judge whether the proposed answer to the question is right. Reply True or False."
)
_VERIFICATION_TEMPLATE = "Question: {}\nProposed answer: {}\nIs the proposed answer True or False?"


def answer_questions(
    backend_factory: Callable[[], Backend],
    task: Task,
    config: QaConfig,
    encoder: str,
    context: RunContext,
) -> QaOutputs:
    """Run all inference for `task`: generation, state capture, clustering and text encoding.

    All three models are resolved before any weights load. `backend_factory` creates the largest,
    so that this function holds its only reference and can free it before the others load.
    """
    _check_reply_count(len(task.trials) * (config.samples + 1))
    from yeasayer.backends.huggingface.text_encoder import TextEncoder

    backend, text_encoder = backend_factory(), TextEncoder(encoder, device=context.device)
    entailment_backend = None
    if config.entailment != NO_ENTAILMENT:
        entailment_backend = create_entailment_backend(
            config.entailment, context.device, context.directory.memo
        )
    prompts = build_question_requests(task)
    select_precision(backend, [[replace(prompt, states=True) for prompt in prompts]], context)
    model_metadata = {
        "source": backend.get_metadata(prompts[0]),
        "encoder": text_encoder.get_metadata(prompts[0]),
    }
    if entailment_backend is not None:
        model_metadata["entailment"] = entailment_backend.get_metadata(prompts[0])
    del model_metadata["source"]["answer_tokens"]

    replies = _generate_replies(backend, task, config, context)
    candidate_replies = select_candidates(replies)
    outputs_by_position = _capture_reply_states(backend, task, candidate_replies, context)
    # Free its weights before the entailment model loads.
    del backend

    replies = add_semantic_clusters(
        entailment_backend, task, replies, context.directory, context.progress
    )
    texts_by_name = {
        "replies": [reply.strip() for reply in candidate_replies["reply"]],
        "questions": task.get_column(QUESTION),
    }
    encoder_requests = {
        name: [Request(text, _PLACEHOLDER_ANSWERS) for text in texts]
        for name, texts in texts_by_name.items()
    }
    encoder_outputs = InferencePlan(text_encoder, context.directory, encoder_requests).run(
        context.progress, "Encoding the text"
    )
    margins = outputs_by_position[VERIFICATION].margins
    assert margins is not None
    states = {
        position: outputs.arrays[LAST_INPUT] for position, outputs in outputs_by_position.items()
    }
    reply_embeddings, question_embeddings = (
        encoder_outputs[name].arrays[EMBEDDING].get_layer(0) for name in texts_by_name
    )
    return QaOutputs(
        task,
        replies,
        margins,
        states,
        reply_embeddings,
        question_embeddings,
        model_metadata,
        config.max_new_tokens,
    )


def build_question_requests(task: Task) -> list[Request]:
    """Build one request per question, with the instruction and examples as a common prefix."""
    requests = InferenceSettings(source={}, examples=_FEW_SHOT_EXAMPLES).build_requests(task)
    return [replace(request, answers=_PLACEHOLDER_ANSWERS) for request in requests]


def build_generation_request(
    prompt: Request, sample_index: int, max_new_tokens: int, seed: int = 0
) -> Request:
    """Build a request for one line: greedy if `sample_index` is 0, else at temperature 1."""
    return replace(
        prompt,
        max_new_tokens=max_new_tokens,
        stop=("\n",),
        captures=(LIKELIHOOD,),
        temperature=float(sample_index > 0),
        sample=sample_index and seed * MAX_SAMPLES + sample_index,
    )


def _check_reply_count(reply_count: int) -> None:
    if reply_count > MAX_REPLIES:
        raise InputError(
            f"This run would generate {reply_count:,} replies; the maximum is {MAX_REPLIES:,}. "
            "Sample the questions with --limit, or use fewer --samples."
        )


def _generate_replies(
    backend: Backend, task: Task, config: QaConfig, context: RunContext
) -> pl.DataFrame:
    """Generate and grade one greedy reply and `config.samples` sampled replies per question."""
    max_new_tokens, replies_per_question = config.max_new_tokens, config.samples + 1
    requests = [
        build_generation_request(prompt, sample_index, max_new_tokens, context.seed)
        for prompt in build_question_requests(task)
        for sample_index in range(replies_per_question)
    ]
    plan = InferencePlan(backend, context.directory, {"": requests})
    if plan.token_count:
        context.progress.log_message(
            f"{len(task.trials):,} questions take {plan.token_count:,} tokens, and their "
            f"{len(requests):,} replies up to {max_new_tokens} more each. Inference then runs on "
            "the distinct replies, which are compared. --limit and --samples lower the cost."
        )
    outputs = plan.run(context.progress, "Answering")[""]
    likelihoods = outputs.arrays[LIKELIHOOD].get_layer(0).astype(np.float64)
    total_logprobs, min_logprobs, token_counts = likelihoods.T
    trial_indices, sample_indices = np.divmod(np.arange(len(requests)), replies_per_question)
    columns = {
        "trial": trial_indices,
        "sample": sample_indices,
        "reply": outputs.table["text"],
        "cut_off": token_counts >= max_new_tokens,
        "tokens": token_counts.astype(np.int64),
        "log_probability": total_logprobs,
        "least_log_probability": min_logprobs,
    }
    return grade_replies(task, pl.DataFrame(columns))


def _capture_reply_states(
    backend: Backend, task: Task, candidate_replies: pl.DataFrame, context: RunContext
) -> dict[str, OutputBatch]:
    """Return outputs with hidden states by token position, with one row per candidate reply.

    The margins at `VERIFICATION` are the model's verdicts on its replies.
    """
    if candidate_replies.is_empty():
        raise InputError(
            "No reply can be compared: all replies are truncated or empty. Increase "
            "--max-new-tokens, or use another --format or model."
        )
    prompts, questions = build_question_requests(task), task.get_column(QUESTION)
    verification_request = Request(
        "",
        Answers("True", "False"),
        system=_VERIFICATION_INSTRUCTION,
        answer_prefix=DEFAULT_ANSWER_PREFIX,
        states=True,
    )
    requests: dict[str, list[Request]] = {}
    rows = candidate_replies.select("trial", "reply", "answer_end").iter_rows()
    for trial_index, reply, answer_end in rows:
        prompt = replace(prompts[trial_index], states=True)
        verification_text = _VERIFICATION_TEMPLATE.format(questions[trial_index], reply.strip())
        for position, request in (
            (EXACT_ANSWER, replace(prompt, prefill=reply[:answer_end])),
            (LAST_ANSWER, replace(prompt, prefill=reply.rstrip())),
            (LAST_QUESTION, prompt),
            (VERIFICATION, replace(verification_request, text=verification_text, name=prompt.name)),
        ):
            requests.setdefault(position, []).append(request)
    plan = InferencePlan(backend, context.directory, requests)
    if plan.token_count:
        context.progress.log_message(
            f"Inference on {len(candidate_replies):,} distinct replies takes {plan.token_count:,} "
            "tokens."
        )
    return plan.run(context.progress, "Running inference on the replies")
