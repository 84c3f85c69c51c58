"""Sweeps over synthetic margins, and a scripted backend."""

import hashlib

import numpy as np
from support.synthetic import make_synthetic_outputs, make_synthetic_task

from yeasayer.commands.sweep.analysis.metrics import analyze_sweep
from yeasayer.commands.sweep.result import PromptConfiguration, SweepOutputs
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import OutputBatch, PreparedRequest, RequestOutput
from yeasayer.core.progress import Progress
from yeasayer.core.prompt import Prompt
from yeasayer.evaluation.plan import EvaluationPlan


def run_synthetic_sweep(labels, groups, roles=None, **models):
    """Each of `models` maps configuration names to margins or to an `OutputBatch`."""
    task = make_synthetic_task(labels, groups)
    grid = [
        PromptConfiguration(
            name=name,
            phrasing=1,
            order=None,
            role=(roles or {}).get(name, "semantic"),
            prompt=Prompt(name),
        )
        for name in next(iter(models.values()))
    ]
    sweep_outputs = [
        SweepOutputs(
            model,
            {},
            {
                name: values if isinstance(values, OutputBatch) else make_synthetic_outputs(values)
                for name, values in configurations.items()
            },
            {},
        )
        for model, configurations in models.items()
    ]
    return analyze_sweep(
        task,
        EvaluationPlan.from_task(task),
        grid,
        sweep_outputs,
        Progress(),
        lambda *key: " ".join(key),
    )


class ScriptedBackend:
    """`margin` maps a request to its margin. Backends share `events` to record call order."""

    supports_hidden_states = False

    def __init__(self, name, margin, events, *, refused=(), fail_after=None):
        self.name, self.margin, self.events = name, margin, events
        self.refused, self.fail_after = refused, fail_after

    def get_metadata(self, request):
        return {"model": self.name, "revision": self.name, "format": "chat"}

    def prepare_requests(self, requests):
        for request in requests:
            if request.answers.positive in self.refused:
                raise InputError(f"Cannot tell {request.answers.positive} apart.")
        self.events.append(("plan", self.name, len(requests)))
        keys = (
            hashlib.sha256(f"{self.name}{request}".encode()).hexdigest() for request in requests
        )
        return [
            PreparedRequest(request, key, 1) for request, key in zip(requests, keys, strict=True)
        ]

    def run_requests(self, prepared_requests):
        self.events.append(("read", self.name, len(prepared_requests)))
        for index, prepared_request in enumerate(prepared_requests):
            if index == self.fail_after:
                raise KeyboardInterrupt
            margin = self.margin(prepared_request.request)
            yield [
                (
                    prepared_request,
                    RequestOutput(-np.logaddexp(0, -margin), -np.logaddexp(0, margin)),
                )
            ]

    def __del__(self):
        self.events.append(("freed", self.name, 0))
