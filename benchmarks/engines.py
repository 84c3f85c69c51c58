"""A whole forward pass in other inference engines.

Each `start_*` converts the model into `directory`, and yields functions that differ in their
settings. A function takes the prompts' token ids and the answers' token ids, and returns a
(prompts, answer tokens) array of logits, up to a constant for each prompt.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import batched

import ctranslate2
import httpx2
import numpy as np
import openvino
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import llama_server
from benchmarks.peers import find_common_prefix

_LLAMA_SLOT_COUNT = 4


class _LastTokenLogits(torch.nn.Module):
    """Takes right-padded rows, which need no mask under causal attention."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, token_ids, last_indices):
        states = self.model.base_model(token_ids, use_cache=False).last_hidden_state
        indices = last_indices[:, None, None].expand(-1, 1, states.shape[-1])
        return self.model.get_output_embeddings()(states.gather(1, indices)[:, 0])


@contextmanager
def start_openvino(model_name, directory):
    module = _LastTokenLogits(AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32))
    example = torch.ones(2, 8, dtype=torch.long), torch.tensor([7, 7])
    dynamic = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        module.eval(), example, dynamic_shapes=((dynamic, dynamic), (dynamic,))
    )
    converted = openvino.convert_model(program)
    # By default it would use bfloat16 on a CPU that has it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(converted, "CPU", settings)

    def compute_logits(batch_size, prompts, answer_ids):
        logits = np.empty((len(prompts), len(answer_ids)))
        lengths = np.array([*map(len, prompts)])
        for rows in map(list, batched(np.argsort(lengths), batch_size, strict=False)):
            token_ids = np.zeros((len(rows), lengths[rows].max()), np.int64)
            for padded, row in zip(token_ids, rows, strict=True):
                padded[: lengths[row]] = prompts[row]
            logits[rows] = compiled([token_ids, lengths[rows] - 1])[0][:, answer_ids]
        return logits

    yield {f"batches of {size}": partial(compute_logits, size) for size in (1, 8)}


@contextmanager
def start_ctranslate2(model_name, directory, compute_type="float32"):
    path = directory / "ctranslate2"
    if not path.exists():
        ctranslate2.converters.TransformersConverter(model_name).convert(path, None, "float32")
    generator = ctranslate2.Generator(
        str(path), compute_type=compute_type, intra_threads=torch.get_num_threads()
    )
    tokenizer = AutoTokenizer.from_pretrained(model_name)

    def compute_logits(batch_size, prompts, answer_ids):
        tokens = [*map(tokenizer.convert_ids_to_tokens, prompts)]
        prefix = find_common_prefix(tokens)
        results = generator.generate_batch(
            [row[len(prefix) :] for row in tokens],
            static_prompt=prefix,
            max_batch_size=batch_size,
            max_length=1,
            include_prompt_in_result=False,
            return_logits_vocab=True,
        )
        return np.array([np.array(result.logits[0][0])[answer_ids] for result in results])

    yield {f"batches of {size}, cached prefix": partial(compute_logits, size) for size in (1, 8)}


@contextmanager
def start_llama_server(model_name, directory):
    """A token outside the server's 50 most probable ones gets a logit of minus infinity."""
    llama_server.export_gguf(model_name, path := directory / "model.gguf")
    options = (
        f"--threads {torch.get_num_threads()} --parallel {_LLAMA_SLOT_COUNT} --ctx-size 2048 "
        f"{llama_server.FLOAT32_OPTIONS}"
    )

    def request_logits(answer_ids, prompt):
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 50, "temperature": 0}
        response = client.post("/completion", json=body).raise_for_status()
        [token] = response.json()["completion_probabilities"]
        logprobs = {entry["id"]: entry["logprob"] for entry in token["top_logprobs"]}
        return [logprobs.get(token_id, -np.inf) for token_id in answer_ids]

    def compute_logits(slot_count, prompts, answer_ids):
        with ThreadPoolExecutor(slot_count) as pool:
            return np.array([*pool.map(partial(request_logits, answer_ids), prompts)])

    with (
        llama_server.start_llama_server(path, options) as url,
        httpx2.Client(base_url=url, timeout=600, trust_env=False) as client,
    ):
        yield {
            f"{count} slots, cached prefix": partial(compute_logits, count)
            for count in (1, _LLAMA_SLOT_COUNT)
        }
