"""Run inference on a test set, with the prompt and the settings of a finished collection."""

from dataclasses import replace

from yeasayer.core.collection import Collection
from yeasayer.core.configs import InferenceConfig
from yeasayer.core.exclusions import exclude_trials, get_exclusion_limit
from yeasayer.core.layers import format_layer_selection
from yeasayer.core.outputs import Backend
from yeasayer.core.pairs import SWAPPED, swap_pairs
from yeasayer.core.request import Request
from yeasayer.core.task import Task
from yeasayer.inference.encoder_control import encode_texts, load_text_encoder
from yeasayer.inference.plan import InferencePlan
from yeasayer.inference.verdicts import (
    exclude_missing_verdicts,
    find_missing_verdicts,
    remove_incomplete_variants,
)
from yeasayer.storage.run_context import RunContext

_MAIN_VARIANT = "main"


def collect_test_outputs(
    backend: Backend,
    main: Collection,
    task: Task,
    config: InferenceConfig,
    context: RunContext,
    description: str = "Running the test set",
) -> Collection:
    """Run the requests that the rules of `main` need for `task`: no control, and no preflight."""
    # The preflight or a classifier may have changed the prompt.
    full_task, settings = replace(task, prompt=main.task.prompt), main.setup
    failures, missing = dict[str, str](), dict[str, bool]()

    def build_requests(task: Task) -> dict[str, list[Request]]:
        orders = {_MAIN_VARIANT: task} | ({SWAPPED: swap_pairs(task)} if task.pair else {})
        requests = {
            name: settings.build_requests(
                ordered_task,
                max_new_tokens=config.max_new_tokens,
                states=bool(main.outputs.states),
                layers=None if config.layers is None else format_layer_selection(config.layers),
            )
            for name, ordered_task in orders.items()
        }
        if settings.repairs and "examples" in main.variants:
            few_shot_settings = settings.model_copy(update={"examples": settings.repairs.examples})
            requests["examples"] = few_shot_settings.build_requests(task)
        return requests

    while True:
        task = exclude_missing_verdicts(exclude_trials(full_task, failures), missing)
        requests = build_requests(task)
        remaining_exclusions = get_exclusion_limit(len(full_task.trials)) - len(failures)
        plan = InferencePlan(
            backend, context.directory, requests, max_failures=remaining_exclusions * len(requests)
        )
        variants = plan.run(context.progress, description)
        new_failures = {
            task.trials[index].id: reason
            for name in requests
            for index, reason in plan.get_failures(name).items()
        }
        if new_failures:
            failures |= new_failures
        elif new_missing := find_missing_verdicts(
            task, variants[_MAIN_VARIANT], variants.get(SWAPPED)
        ):
            missing |= new_missing
        else:
            break
    outputs = variants.pop(_MAIN_VARIANT)
    remove_incomplete_variants(variants, keep=_MAIN_VARIANT)
    # Only a text classifier for classes reads the embeddings of test rows.
    needs_embeddings = settings.encoder and task.prompt.answers.is_nominal
    if needs_embeddings and (encoder := load_text_encoder(config, context.device, {})):
        variants |= encode_texts(encoder, task, context)
    settings = settings.model_copy(update={"missing_verdicts": len(missing)})
    return Collection(task, outputs, settings, variants)
