"""The prompts of a task as other tools take them, and inference on them with anyjev."""

import numpy as np
from scipy.special import logsumexp

from benchmarks.timing import time_call
from yeasayer.backends.huggingface.attention_plan import get_common_prefix_length

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
AGREEMENT_TOLERANCE = 1e-3


def render_prompts(task, tokenizer):
    return [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": task.prompt.render(trial.fields)}],
            tokenize=False,
            add_generation_prompt=True,
        )
        for trial in task.trials
    ]


def find_common_prefix(rows):
    first, last = min(rows), max(rows)
    return first[: get_common_prefix_length(first, last)]


def get_answer_ids(source):
    """Return the first token ids of the first two answers, from a run's metadata `source`."""
    return [
        sorted({path["ids"][0] for path in source["answer_tokens"][answer]})
        for answer in ("positive", "negative")
    ]


def compute_margins(logits, answer_ids):
    """`logits` has a column for each of the concatenated `answer_ids`."""
    positive, negative = np.split(np.asarray(logits), [len(answer_ids[0])], axis=1)
    return logsumexp(positive, axis=1) - logsumexp(negative, axis=1)


def select_fastest_setting(functions, *sample_arguments):
    """Return the name of the fastest of `functions`, a dict, after one call to warm each up."""

    def measure_seconds(name):
        return min(time_call(functions[name], *sample_arguments)[0] for _ in range(2))

    return min(functions, key=measure_seconds)


def run_anyjev_hidden_states(backend, answer_ids, batch_size, prompts):
    """Return the margins and the states of every layer at the last token."""
    backend.batch_size = batch_size
    states, logprobs, _ = backend.hidden_states(
        prompts, range(backend.n_layers + 1), [np.concatenate(answer_ids)] * len(prompts)
    )
    return compute_margins(logprobs, answer_ids), states


def run_anyjev_score_shared(backend, answer_ids, batch_size, prompts):
    """Return the margins and None. The common prefix, up to a token boundary, is computed once."""
    backend.batch_size, tokenizer = batch_size, backend.tokenizer
    prefix_ids = find_common_prefix(tokenizer(prompts, add_special_tokens=False)["input_ids"])
    prefix = tokenizer.decode(prefix_ids).rstrip()
    [logprobs] = backend.score_shared(
        [(prefix, [prompt[len(prefix) :] for prompt in prompts])], [np.concatenate(answer_ids)]
    )
    assert not backend.shared_fallbacks, "the prefix was not shared"
    return compute_margins(logprobs, answer_ids), None
