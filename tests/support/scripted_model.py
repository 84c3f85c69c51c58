"""Tiny models whose greedy reply follows a script, with margins that depend on the prompt."""

from itertools import pairwise

import torch
from support.tiny_models import CHAT_TEMPLATE, make_tiny_model, make_tiny_tokenizer


def make_scripted_model(script, model_type="llama", template=CHAT_TEMPLATE, extra_tokens=()):
    """Return a model and its tokenizer.

    Each item of `script` is a token, or a tuple of tokens between which the prompt decides. A token
    is predicted from the previous one, so none may occur twice. The first item ends the prompt.
    """
    steps = [(item,) if isinstance(item, str) else item for item in [*script, "<|end|>"]]
    tokenizer = make_tiny_tokenizer(template)
    tokens = [*extra_tokens, *(token for step in steps for token in step)]
    tokenizer.add_tokens([token for token in tokens if len(tokenizer.tokenize(token)) > 1])
    model = make_tiny_model(
        model_type, vocab_size=len(tokenizer), initializer_range=0.1, tie_word_embeddings=False
    )
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight

    def get_ids(step):
        return [tokenizer.encode(token, add_special_tokens=False)[0] for token in step]

    with torch.no_grad():
        head[:, : len(steps)] = 0
        for dimension, (step, next_step) in enumerate(pairwise(steps)):
            embeddings[get_ids(step)] = 0
            embeddings[get_ids(step), dimension] = 8.0
            head[get_ids(next_step), dimension] = 3.0
            head[get_ids(next_step), len(steps) :] *= 10
    return model, tokenizer
