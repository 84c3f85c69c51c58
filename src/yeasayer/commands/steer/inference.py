"""Run unsteered inference, fit directions on the training split, and steer the held-out split."""

from dataclasses import replace

from yeasayer.commands.steer.analysis.directions import find_directions
from yeasayer.commands.steer.analysis.effects import SteeringOutputs
from yeasayer.commands.steer.analysis.split import DataSplit
from yeasayer.commands.steer.config import SteerConfig
from yeasayer.commands.steer.result import RANDOM_CONTROL_NAMES, SteeringSetting
from yeasayer.core.collection import InferenceSettings
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.outputs import HEADS, LAST_INPUT, Backend, OutputBatch
from yeasayer.core.steering import Steering
from yeasayer.evaluation.answer_mass import compute_answer_mass
from yeasayer.inference.plan import InferencePlan, run_cached_inference
from yeasayer.inference.precision import select_precision
from yeasayer.storage.run_context import RunContext

MAX_STEERED_REQUESTS = 2_000_000


def _list_settings(config: SteerConfig) -> list[SteeringSetting]:
    """Return each direction at each strength and at zero, then the random controls of each kind."""
    direction_names, strengths = config.parse_directions(), config.parse_strengths()
    return [
        SteeringSetting(name, strength) for name in direction_names for strength in strengths
    ] + [
        SteeringSetting(control_name, strength, control_index + 1)
        for control_name in dict.fromkeys(RANDOM_CONTROL_NAMES[name] for name in direction_names)
        for control_index in range(config.random)
        for strength in strengths
        if strength
    ]


def run_steering(
    backend: Backend,
    training: DataSplit,
    held_out: DataSplit,
    config: SteerConfig,
    context: RunContext,
) -> SteeringOutputs:
    """Fit directions on `training`, and run inference on `held_out` under every setting."""
    directory, progress, settings = context.directory, context.progress, _list_settings(config)
    request_count = len(settings) * len(held_out.task.trials)
    if request_count > MAX_STEERED_REQUESTS:
        raise InputError(
            f"This run would make {request_count:,} steered requests; the maximum is "
            f"{MAX_STEERED_REQUESTS:,}. Sample the trials with --limit, or use fewer --strengths "
            "or --directions."
        )
    direction_names = config.parse_directions()
    training_requests, held_out_requests = (
        InferenceSettings(source={}).build_requests(data_split.task, states=True)
        for data_split in (training, held_out)
    )
    if "heads" in direction_names:
        training_requests = [replace(request, captures=(HEADS,)) for request in training_requests]
    # Raises before any inference if the model does not support steering.
    backend.prepare_requests([replace(held_out_requests[0], steering=Steering(()))])
    select_precision(backend, [training_requests], context)
    unsteered_requests = {"training": training_requests, "held out": held_out_requests}
    token_count = InferencePlan(backend, directory, unsteered_requests).token_count
    progress.log_message(
        f"The unsteered trials take {token_count:,} tokens. Then {len(settings):,} settings on "
        f"{len(held_out_requests):,} held-out trials take up to {request_count:,} requests, of "
        "about a token each."
    )
    metadata = backend.get_metadata(held_out_requests[0])
    # One request gives the layer count, so that an invalid layer fails before the full inference.
    first_outputs = run_cached_inference(
        backend, directory, held_out_requests[:1], progress, "Loading the model"
    )
    layer = _resolve_layer(config.layer, first_outputs.arrays[LAST_INPUT].shape[1])
    unsteered_outputs = InferencePlan(backend, directory, unsteered_requests).run(
        progress, "Running inference"
    )
    _check_answer_mass(unsteered_outputs["training"])

    head_count = int(str(metadata["attention_heads"])) if "heads" in direction_names else 0
    directions = find_directions(
        unsteered_outputs["training"],
        training.evaluation_plan,
        direction_names,
        layer,
        head_count,
        progress,
    )
    steerings = directions.build_steerings(settings, training.evaluation_plan.seed)
    if not steerings:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in directions.skipped.items())
        raise InputError(f"No direction could be fitted ({reasons}). Try other --directions.")
    steered_requests = {
        str(setting): [
            replace(request, states=False, steering=steering) for request in held_out_requests
        ]
        for setting, steering in steerings.items()
    }
    outputs = InferencePlan(backend, directory, steered_requests).run(progress, "Steering")
    steered_outputs = {setting: outputs[str(setting)] for setting in steerings}
    return SteeringOutputs(
        training, held_out, directions, unsteered_outputs["held out"], steered_outputs, metadata
    )


def _resolve_layer(layer: int | None, layer_count: int) -> int | None:
    """Return `layer` as a non-negative index, or None if it is None."""
    if layer is not None and not -layer_count <= layer < layer_count:
        raise InputError(
            f"--layer must be from 0 to {layer_count - 1} for this model, or -1 for the last "
            f"layer, which follows the final norm; got {layer}."
        )
    return None if layer is None else layer % layer_count


def _check_answer_mass(outputs: OutputBatch) -> None:
    mass = compute_answer_mass(outputs)
    if mass is not None and mass.too_little:
        first_tokens = format_values([token.text for token in mass.first_tokens[:3]])
        raise InputError(
            f"Without steering, the median probability of the answers is only {mass.median:.2%}, "
            f"and replies start with {first_tokens}. Choose other --answers, a --prompt or a "
            "--format."
        )
