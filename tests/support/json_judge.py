"""A tiny model and a mock server that write a reason, and then a verdict, in JSON."""

import math
from itertools import pairwise

import numpy as np
import torch
from support.mock_server import MockServer, Response
from support.synthetic_margins import OFFSET, parse_evidence
from support.tiny_models import make_tiny_model, make_tiny_tokenizer

JSON_PROMPT = 'Is {statement} true? Reply in JSON with a "reason", then a "verdict" of yes or no.'
# A reply to a prompt with this word ends before its verdict.
NO_VERDICT_WORD = "riddle"
_OPENING_TOKENS = ['{"reason": "It is so.", ', '"verdict":', ' "']
_CLOSING_TOKEN = '"}'


def make_json_model():
    """Return a (model, tokenizer) pair. The reply is fixed, except for the verdict's margin."""
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_tokens([*_OPENING_TOKENS, _CLOSING_TOKEN])
    model = make_tiny_model("phi", initializer_range=0.1, vocab_size=len(tokenizer))
    steps = [[token] for token in _OPENING_TOKENS]
    steps += [["yes", "no"], [_CLOSING_TOKEN], [tokenizer.eos_token]]
    steps = [tokenizer.convert_tokens_to_ids(tokens) for tokens in steps]
    embeddings, head = model.get_input_embeddings().weight, model.lm_head
    with torch.no_grad():
        head.bias[:] = 0.0
        head.bias[steps[0]] = 30.0
        head.weight[:, : len(steps)] = 0.0
        # Each step's tokens dominate one dimension, which selects the next step's tokens.
        for dimension, (token_ids, next_ids) in enumerate(pairwise(steps)):
            embeddings[token_ids, dimension] = 10.0
            head.weight[next_ids, dimension] = 8.0
    return model, tokenizer


def make_json_choice(margin, reason="It is so."):
    """Return a chat completion's choice with this margin at its verdict, or with no verdict."""
    steps = [[(token, -0.01)] for token in ('{"', "reason", '":', ' "', reason, '",')]
    if margin is not None:
        verdicts = [("yes", -np.logaddexp(0, -margin)), ("no", -np.logaddexp(0, margin))]
        steps += [[(token, -0.01)] for token in (' "', "verdict", '":', ' "')]
        steps.append([(word, float(value) + math.log(0.99)) for word, value in verdicts])
        steps.append([(_CLOSING_TOKEN, -0.01)])
    content = []
    for step in steps:
        pairs = sorted([*step, ("\t", -20.0)], key=lambda pair: -pair[1])
        entries = [{"token": token, "logprob": value} for token, value in pairs]
        content.append(entries[0] | {"top_logprobs": entries})
    return {
        "message": {"content": "".join(entry["token"] for entry in content)},
        "logprobs": {"content": content},
        "finish_reason": "stop",
    }


def make_json_response(call, compute_margin=lambda evidence: evidence + OFFSET):
    """Return the response whose margin is a function of the prompt's `<evidence>`."""
    margin = None if NO_VERDICT_WORD in call.prompt else compute_margin(parse_evidence(call.prompt))
    return Response(200, {"choices": [make_json_choice(margin)], "model": call.body["model"]})


def make_json_server(**options):
    return MockServer(script=lambda call: make_json_response(call, **options))
