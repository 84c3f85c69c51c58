"""A natural-language inference model as a `Backend`, so that its outputs are cached.

A request's `system` is the premise and its `text` the hypothesis. The margin is the
log-probability of entailment minus that of the most probable other class, so it is positive if the
model predicts entailment.
"""

from collections.abc import Generator, Sequence
from functools import cached_property
from itertools import batched
from typing import Any

import torch
from pydantic import JsonValue
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from yeasayer.backends.huggingface.cache_key import compute_entailment_key
from yeasayer.backends.huggingface.devices import choose_device
from yeasayer.backends.huggingface.linears import use_fast_linears
from yeasayer.backends.huggingface.memory import catch_out_of_memory
from yeasayer.backends.huggingface.model_files import catch_load_errors, resolve_model_location
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.outputs import PreparedRequest, RequestOutput
from yeasayer.core.request import Request

_ENTAILMENT_LABEL = "entailment"
_BATCH_SIZE = 32


class EntailmentBackend:
    supports_hidden_states = False

    def __init__(
        self, name: str, revision: str | None = None, *, device: str | None = None
    ) -> None:
        self._device = choose_device(device)
        with catch_load_errors(name):
            self._name, self._revision, commit, *_ = resolve_model_location(name, revision)
            self._load_options: dict[str, Any] = {"revision": commit, "trust_remote_code": False}
            labels = AutoConfig.from_pretrained(self._name, **self._load_options).id2label
            self._tokenizer = AutoTokenizer.from_pretrained(self._name, **self._load_options)
        self._entailment_mask = torch.tensor(
            [labels[i].lower() == _ENTAILMENT_LABEL for i in sorted(labels)]
        )
        if self._entailment_mask.sum() != 1:
            raise InputError(
                f"{name!r} has the classes {format_values(labels.values())}, and none is "
                "entailment. Set --entailment to a natural-language inference model."
            )
        # Truncate the start of a long question, never the answer that follows it.
        self._tokenizer.truncation_side = "left"

    def get_metadata(self, request: Request) -> dict[str, JsonValue]:
        return {"model": self._name, "revision": self._revision}

    def prepare_requests(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        rows = self._encode_pairs(requests)["input_ids"] if requests else []
        return [
            PreparedRequest(request, compute_entailment_key(self._revision, ids), len(ids))
            for request, ids in zip(requests, rows, strict=True)
        ]

    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        sorted_requests = sorted(prepared_requests, key=lambda prepared: prepared.token_count)
        for batch in batched(sorted_requests, _BATCH_SIZE, strict=False):
            requests = [prepared.request for prepared in batch]
            inputs = self._encode_pairs(requests, padding=True, return_tensors="pt")
            with (
                catch_out_of_memory(self._device),
                torch.inference_mode(),
                use_fast_linears(self._model),
            ):
                logprobs = self._model(**inputs.to(self._device)).logits.log_softmax(-1).cpu()
            yield [
                (
                    prepared,
                    RequestOutput(
                        row[self._entailment_mask].item(), row[~self._entailment_mask].max().item()
                    ),
                )
                for prepared, row in zip(batch, logprobs, strict=True)
            ]

    def _encode_pairs(self, requests: Sequence[Request], **options: Any) -> Any:
        premises = [request.system for request in requests]
        hypotheses = [request.text for request in requests]
        return self._tokenizer(
            premises, hypotheses, truncation=True, split_special_tokens=True, **options
        )

    @cached_property
    def _model(self) -> Any:
        with catch_load_errors(self._name):
            return AutoModelForSequenceClassification.from_pretrained(
                self._name, dtype=torch.float32, use_safetensors=True, **self._load_options
            ).to(self._device)
