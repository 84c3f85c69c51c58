"""Estimate a step's remaining inference with a dry run, which reuses the study's request code."""

from collections.abc import Generator, Sequence

from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.commands.qa.config import QA_OPTIONS, QaConfig
from yeasayer.commands.qa.inference import answer_questions
from yeasayer.commands.replicate.plan import Step
from yeasayer.commands.replicate.result import StudyCost
from yeasayer.commands.sweep.config import SweepConfig
from yeasayer.commands.sweep.grid import load_grid
from yeasayer.commands.sweep.grid_file import GridFile
from yeasayer.commands.sweep.inference import run_grid_inference
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.configs import InferenceConfig
from yeasayer.core.errors import TRANSIENT_ERRORS, InputError
from yeasayer.core.outputs import PreparedRequest, RequestOutput
from yeasayer.core.progress import Progress
from yeasayer.core.request import Request
from yeasayer.inference.collection import collect_outputs
from yeasayer.inference.plan import InferencePlan
from yeasayer.storage.run_context import RunContext
from yeasayer.storage.run_directory import RunDirectory


class _DryRunAbortedError(Exception):
    """Aborts a dry run at its first inference call, and carries the requests of that call."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests


class _DryRunBackend(HuggingFaceBackend):
    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        raise _DryRunAbortedError([prepared.request for prepared in prepared_requests])


class _DryRunDirectory(RunDirectory):
    def initialize_directory(self, needed_bytes: int = 0) -> None:
        """Skip the disk space check, because a dry run stores nothing."""


def estimate_step_cost(step: Step, context: RunContext, flops: float) -> StudyCost:
    """Estimate the tokens, bytes and seconds of the uncached requests, at `flops` FLOP/s."""
    assert step.task is not None and step.model.checkpoint is not None
    empty_cost = StudyCost(study=step.study, model=step.model.label, trials=len(step.task.trials))
    try:
        backend = _DryRunBackend(step.model.checkpoint, format=step.options.get("format", "auto"))
        backend.reduced_precision = None
        requests = _capture_requests(
            step, backend, RunContext(_DryRunDirectory(), Progress(), context.seed, context.device)
        )
        plan = InferencePlan(
            backend, RunDirectory(step.get_directory(context.directory.path)), {"": requests}
        )
    except TRANSIENT_ERRORS:
        raise
    except InputError as error:
        return empty_cost.model_copy(update={"refused": str(error)})
    seconds = 2 * step.model.matmul_parameter_count * plan.token_count / flops
    return empty_cost.model_copy(
        update={"tokens": plan.token_count, "bytes": plan.array_bytes, "seconds": seconds}
    )


def _capture_requests(
    step: Step, backend: HuggingFaceBackend, context: RunContext
) -> list[Request]:
    """Return the requests that `step` makes before it receives any output."""
    assert step.task is not None
    options = {name: value for name, value in step.options.items() if name != "format"}
    try:
        if step.study == "sweep":
            task, grid = load_grid(step.task, GridFile())
            run_grid_inference(
                {step.model.label: lambda: backend},
                task,
                grid,
                SweepConfig(),
                context,
                runs_preflight=False,
            )
        elif step.study == "qa":
            configs = ConfigSet(options, QA_OPTIONS)
            encoder = configs[InferenceConfig].encoder
            answer_questions(lambda: backend, step.task, configs[QaConfig], encoder, context)
        else:
            collect_outputs(
                backend, step.task, InferenceConfig(**options), context, runs_preflight=False
            )
    except _DryRunAbortedError as error:
        return error.requests
    raise AssertionError("The dry run made no inference call, although its cache was empty.")
