"""Run inference on a task, and on the control and repair variants that it supports."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from yeasayer.core.classifiers import ClassifierBackend
from yeasayer.core.collection import (
    CANDIDATE_ONLY,
    REASONING_SKIPPED,
    SHUFFLED_CONTEXT,
    ZERO_SHOT,
    Collection,
    InferenceSettings,
)
from yeasayer.core.configs import InferenceConfig
from yeasayer.core.errors import InputError
from yeasayer.core.exclusions import describe_failure, exclude_trials, get_exclusion_limit
from yeasayer.core.layers import format_layer_selection
from yeasayer.core.methods import resolve_methods
from yeasayer.core.options import DEFAULT_NEW_TOKENS
from yeasayer.core.outputs import Backend, OutputBatch
from yeasayer.core.pairs import SWAPPED, swap_pairs
from yeasayer.core.repairs import PROMPTED_REPAIRS
from yeasayer.core.request import Request
from yeasayer.core.server_metadata import get_server_metadata
from yeasayer.core.task import Task, Trial
from yeasayer.inference.encoder_control import encode_texts, load_text_encoder
from yeasayer.inference.method_requests import build_method_requests
from yeasayer.inference.pairs import add_tied_outputs
from yeasayer.inference.plan import InferencePlan
from yeasayer.inference.precision import select_precision
from yeasayer.inference.preflight import Preflight, run_preflight
from yeasayer.inference.repair_requests import RepairRequests
from yeasayer.inference.verdicts import (
    exclude_missing_verdicts,
    find_missing_verdicts,
    remove_incomplete_variants,
)
from yeasayer.stats.folds import Folds, encode_groups
from yeasayer.storage.run_context import RunContext
from yeasayer.tasks.variants import (
    remove_contexts,
    render_few_shot_examples,
    select_few_shot_examples,
    shuffle_contexts,
)

_MAIN_VARIANT = "main"


def collect_outputs(
    backend: Backend,
    task: Task,
    config: InferenceConfig,
    context: RunContext,
    *,
    needs_text: bool = True,
    runs_preflight: bool = True,
) -> Collection:
    """Run the requests of `task` and its variants, after validating all of them.

    Trials that cannot run are excluded, up to `get_exclusion_limit`, and counted in `task.notes`.
    So are trials whose reply never reaches the verdict position.

    Args:
        needs_text: False generates no text if the verdict is the first token.
        runs_preflight: False takes the verdict position and the token budget as they are given.
    """
    if isinstance(backend, ClassifierBackend):
        task, runs_preflight = backend.adapt_task(task), False
    if task.pair and config.repairs == "all":
        raise InputError("--repairs all cannot be used with --pair, whose repair is both orders.")
    run_directory, progress, seed = context.directory, context.progress, context.seed
    max_new_tokens = config.max_new_tokens if needs_text else 0
    reasoning_tokens = config.reasoning_budget
    layers = None if config.layers is None else format_layer_selection(config.layers)
    examples: list[Trial] = []
    if config.shots:
        # An example that cannot run would make every request fail.
        prepared_requests = backend.prepare_requests(
            InferenceSettings(source={}).build_requests(task)
        )
        example_failures = {
            prepared.request.name: prepared.failure
            for prepared in prepared_requests
            if prepared.failure
        }
        task = exclude_trials(task, example_failures)
        examples, task = select_few_shot_examples(task, config.shots, seed)
    captures_states = config.states and backend.supports_hidden_states
    # A class is often a topic, which is spread over the text and may never reach the last token.
    has_classes = task.prompt.answers.is_nominal
    pools_by_default = config.pooling == "auto" and has_classes and captures_states
    settings = InferenceSettings(
        source={},
        seed=seed,
        examples=render_few_shot_examples(task, examples),
        reasoning_tokens=reasoning_tokens,
        mean_pooling=config.pooling == "mean" or pools_by_default,
    )
    if (layers is not None or settings.mean_pooling) and not captures_states:
        option = "--pooling is 'mean'" if layers is None else f"--layers is {layers!r}"
        raise InputError(
            f"{option}, but hidden states are not captured with --no-states or --server."
        )
    methods = resolve_methods(config.methods)

    def build_requests(task: Task, max_new_tokens: int) -> list[Request]:
        return settings.build_requests(
            task, max_new_tokens=max_new_tokens, states=captures_states, layers=layers
        )

    select_precision(backend, [build_requests(task, max_new_tokens)], context)
    full_task, failures, missing = task, dict[str, str](), dict[str, bool]()
    preflight = None if runs_preflight else Preflight(task, max_new_tokens)
    # Controls and repairs are drawn from the remaining trials, so replan after each exclusion.
    while True:
        task = exclude_missing_verdicts(exclude_trials(full_task, failures), missing)
        has_position = task.prompt.verdict_position is not None
        requests = {_MAIN_VARIANT: build_requests(task, max_new_tokens)}
        if task.pair:
            requests[SWAPPED] = build_requests(swap_pairs(task), max_new_tokens)
        main_names = [*requests]
        prefill = (
            preflight.skipping_prefill if preflight and backend.supports_hidden_states else None
        )
        requests |= _build_comparison_requests(task, settings, max_new_tokens, prefill)
        repair_requests = RepairRequests.from_task(
            backend, task, settings, examples, config.repairs
        )
        requests |= repair_requests.fixed_cost_requests
        plan = base_plan = InferencePlan(backend, run_directory, requests, max_failures=math.inf)
        if _record_failures(plan, requests, task, failures):
            continue

        # Controls are compared with the probe, so they are needed only with hidden states.
        control_tasks, skip_reasons = (
            _build_control_tasks(task, seed, config.controls) if captures_states else ({}, {})
        )
        optional_requests = {
            ("repairs", "--repairs default"): repair_requests.per_trial_requests,
            ("controls", "--no-controls"): {
                # One generated token gives the probes the state at the answer position too.
                name: build_requests(control_task, min(max_new_tokens, 1))
                for name, control_task in control_tasks.items()
            },
            ("methods", "leaving out --methods"): (
                build_method_requests(backend, methods, settings.build_requests(task), layers)
                if methods and captures_states
                else {}
            ),
        }
        cost_messages = []
        for (category, skip_hint), added_requests in optional_requests.items():
            if added_requests:
                requests |= added_requests
                previous_plan = plan
                plan = InferencePlan(backend, run_directory, requests, max_failures=math.inf)
                cost_messages.append(
                    _describe_added_cost(
                        category, skip_hint, base_plan.token_count, previous_plan, plan
                    )
                )
        if _record_failures(plan, requests, task, failures):
            continue
        needs_encoder = captures_states and config.controls
        text_encoder = (
            load_text_encoder(config, context.device, skip_reasons) if needs_encoder else None
        )

        if preflight is None:
            preflight = run_preflight(
                backend,
                task,
                settings,
                config,
                context,
                states=captures_states,
                layers=layers,
                needs_text=needs_text,
            )
            failures |= preflight.failures
            if preflight.message is not None:
                full_task = replace(full_task, prompt=preflight.task.prompt)
                settings = settings.model_copy(
                    update={
                        "preflight": preflight.message,
                        "verdict_budget": preflight.max_new_tokens,
                    }
                )
            if preflight.message is not None or preflight.failures:
                continue
        if not missing:
            for message in filter(None, cost_messages):
                progress.log_message(message)

        # Only its output shows that a server rejects a trial, or that a reply has no verdict. The
        # main requests then go first, since an exclusion changes the text of the other requests.
        variants: dict[str, OutputBatch] = {}
        remaining_exclusions = get_exclusion_limit(len(full_task.trials)) - len(failures)
        is_single_stage = backend.supports_hidden_states and not has_position
        # A reply with the reasoning skipped shares its whole prompt with the main request.
        first_names = [name for name in requests if name in (*main_names, REASONING_SKIPPED)]
        later_names = [name for name in requests if name not in first_names]
        stages = [[*requests]] if is_single_stage else [first_names, later_names]
        for variant_names in stages:
            stage_requests = {name: requests[name] for name in variant_names}
            if len(stage_requests) < len(requests):
                max_failures = remaining_exclusions * len(stage_requests)
                plan = InferencePlan(
                    backend, run_directory, stage_requests, max_failures=max_failures
                )
            variants |= plan.run(progress, "Running inference")
            if _record_failures(plan, stage_requests, task, failures):
                break
            if new_missing := find_missing_verdicts(task, *map(variants.__getitem__, main_names)):
                missing |= new_missing
                break
        else:
            break

    if text_encoder is not None:
        variants |= encode_texts(text_encoder, task, context)
    example_request = requests[_MAIN_VARIANT][0]
    outputs = variants.pop(_MAIN_VARIANT)
    # Replies with the reasoning skipped are compared trial by trial, so missing ones can remain.
    failure_reasons = remove_incomplete_variants(variants, keep=REASONING_SKIPPED)
    skip_reasons |= {
        name: reason for name, reason in failure_reasons.items() if name not in PROMPTED_REPAIRS
    }
    if preflight.skipping_prefill and REASONING_SKIPPED not in variants:
        skip_reasons[REASONING_SKIPPED] = "a server cannot prefill a reply"
    metadata = {
        "missing_verdicts": len(missing),
        "source": backend.get_metadata(example_request) | get_server_metadata(outputs.table),
        "encoder": text_encoder.get_metadata(example_request) if text_encoder else None,
        "skipped": skip_reasons,
        "repairs": repair_requests.to_repair_prompts(failure_reasons),
    }
    collection = Collection(task, outputs, settings.model_copy(update=metadata), variants)
    return add_tied_outputs(backend, collection, config, context)


def _build_comparison_requests(
    task: Task, settings: InferenceSettings, max_new_tokens: int, skipping_prefill: str | None
) -> dict[str, list[Request]]:
    """Return the variants that omit the examples or the reasoning of the main requests."""
    if not (settings.examples or settings.reasoning_tokens or skipping_prefill):
        return {}
    direct_requests = [
        replace(request, reasoning_tokens=0, skips_thinking=bool(settings.reasoning_tokens))
        for request in settings.build_requests(task, max_new_tokens=max_new_tokens)
    ]
    variants = {}
    if settings.examples or settings.reasoning_tokens:
        variants[ZERO_SHOT] = [replace(request, examples=()) for request in direct_requests]
    if skipping_prefill:
        variants[REASONING_SKIPPED] = [
            replace(request, prefill=skipping_prefill, max_new_tokens=DEFAULT_NEW_TOKENS)
            for request in direct_requests
        ]
    return variants


def _record_failures(
    plan: InferencePlan,
    requests: Mapping[str, Sequence[Request]],
    task: Task,
    failures: dict[str, str],
) -> bool:
    """Add the trials that `plan` failed on to `failures`, by id, and return True if there are any.

    Only the first set of `requests` with failures counts: one trial's text can make later sets
    fail for other trials, as their example or their shuffled context.
    """
    for name, variant_requests in requests.items():
        reasons = {
            variant_requests[index].name: reason
            for index, reason in plan.get_failures(name).items()
        }
        if not reasons:
            continue
        trial_ids = {trial.id for trial in task.trials}
        for request_name, reason in reasons.items():
            if request_name not in trial_ids:
                raise InputError(
                    f"A request of the {name} repair failed; --repairs margins leaves it out. "
                    f"{describe_failure(request_name, reason)}"
                )
        failures |= reasons
        return True
    return False


def _build_control_tasks(
    task: Task, seed: int, is_enabled: bool
) -> tuple[dict[str, Task], dict[str, str]]:
    """Return the tasks of the controls that need inference, and the reasons for skipped ones."""
    if task.context not in task.prompt.columns:
        return {}, {}
    if not is_enabled:
        return {}, dict.fromkeys((CANDIDATE_ONLY, SHUFFLED_CONTEXT), "--no-controls was given")
    folds = Folds.from_groups(encode_groups([trial.group for trial in task.trials]), seed)
    control_tasks = {CANDIDATE_ONLY: remove_contexts(task)}
    shuffled_task = shuffle_contexts(task, folds.outer.tolist(), seed)
    if shuffled_task is None:
        reason = "a fold has only one context, and none to swap it for"
        return control_tasks, {SHUFFLED_CONTEXT: reason}
    return control_tasks | {SHUFFLED_CONTEXT: shuffled_task}, {}


def _describe_added_cost(
    category: str,
    skip_hint: str,
    base_token_count: int,
    previous_plan: InferencePlan,
    plan: InferencePlan,
) -> str | None:
    if (token_count := plan.token_count - previous_plan.token_count) <= 0:
        return None
    byte_count = plan.array_bytes - previous_plan.array_bytes
    disk_text = f" and {byte_count / 1e6:,.0f} MB on disk" if byte_count else ""
    time_text = (
        f", about {token_count / base_token_count:.0%} more time" if base_token_count else ""
    )
    return (
        f"The {category} add {token_count:,} tokens{disk_text}{time_text}; {skip_hint} skips them."
    )
