"""The configs that several commands share. Each field is both a Python keyword and a flag.

Values keep the form in which they were passed, such as "a,b" or ["a", "b"], because they are hashed
into the names of default run directories.
"""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from yeasayer.core.base_config import BaseConfig, declare_option
from yeasayer.core.options import (
    DEFAULT_CONCURRENCY,
    DEFAULT_ENCODER,
    DEFAULT_NEW_TOKENS,
    DEFAULT_PROBE_C,
    DEFAULT_TIMEOUT,
    Format,
    Intervals,
    Pooling,
    RepairLevel,
    parse_c_values,
    parse_class_prior,
)
from yeasayer.core.precision import AUTO, PRECISIONS

# Groups of fields.
SAMPLING_FIELDS = ("limit", "seed", "labelled")
PROMPT_FIELDS = ("prompt", "prompt_file", "system", "answers", "exact_answers", "ordinal")
# These select classes, ordinal scores or pairs instead of a yes/no question.
ANSWER_KIND_FIELDS = ("answers", "ordinal", "pair")
LABEL_FIELDS = ("label", "positive", "drop", "merge")
FILE_FIELDS = ("sheet", "split", "encoding", "columns")
COLUMN_FIELDS = ("group", "context", "candidate", "family", "difficulty", "keep", *FILE_FIELDS)
OUTPUT_COLUMN_FIELDS = ("reply_column", "margin_column")
WEIGHT_FIELDS = ("revision", "device", "dtype", "trust_remote_code")
SERVER_FIELDS = (
    "server",
    "api_key_env",
    "concurrency",
    "top_logprobs",
    "timeout",
    "server_kind",
    "extra_body",
)
CLUSTER_FIELDS = ("ray", "workers")

_DEFAULT_REASONING_TOKENS = 256
_MAX_GENERATED_TOKENS = 32_768
RATE_BOUNDS: dict[str, Any] = {"gt": 0, "lt": 1}


def _convert_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _convert_integers(answers: object) -> object:
    """Convert levels such as `range(1, 6)` to answer strings."""
    if not isinstance(answers, list):
        return answers
    return [str(answer) if type(answer) is int else answer for answer in answers]


def _list_method_names(methods: object) -> list[str]:
    # Imported here because it loads NumPy, which `--help` must not.
    from yeasayer.core.methods import resolve_methods

    return [*resolve_methods(methods)]


def _validate_methods(methods: object) -> object:
    _list_method_names(methods)
    return methods


def _validate_class_prior(prior: str | list[float]) -> object:
    parse_class_prior(prior)
    return prior


def _validate_c_values(c_values: str | float | list[float]) -> object:
    parse_c_values(c_values)
    return c_values


Scalar = str | bool | int | float
# A list, or a string with commas between the items.
ValueList = Scalar | list[Scalar]
# A hub name or a directory.
ModelName = Annotated[str, BeforeValidator(_convert_path)]
# "all", "NAME,...", scikit-learn classifiers by name, or a list of any of those.
Methods = Annotated[
    Any,
    AfterValidator(_validate_methods),
    PlainSerializer(_list_method_names),
    declare_option(
        (),
        "Compare published methods, such as mass_mean,mlp,ccs,heads.",
        "Analysis",
        "all|NAME,...",
        str,
    ),
]


class DataConfig(BaseConfig):
    """How a source becomes a task."""

    prompt: str | None = declare_option(
        None, "Your prompt, with {column} fields. It is sent unchanged.", "Prompt", "TEXT"
    )
    prompt_file: str | Path | None = declare_option(
        None, "A file that holds the prompt.", "Prompt", "FILE", Path
    )
    system: str | None = declare_option(None, "The system message.", "Prompt", "TEXT")
    optional: ValueList | None = declare_option(
        None, "A field of the prompt that may be empty.", "Prompt", "COLUMN", list[str]
    )
    exact_answers: bool = declare_option(
        False, "Score the answers only as typed, pooling no other spellings.", "Prompt"
    )
    answers: Annotated[str | list[str] | None, BeforeValidator(_convert_integers)] = declare_option(
        None,
        "Two answers, the positive one first, or one for each class or level.",
        "Prompt",
        "A,B,…",
        str,
    )
    ordinal: bool = declare_option(
        False, "The answers are the levels of a score, in ascending order.", "Prompt"
    )
    pair: str | list[str] | None = declare_option(
        None, "Compare two columns, in both orders.", "Data", "COLUMN,COLUMN", str
    )
    verdict_field: str | None = declare_option(
        None, "The field of a JSON reply that holds the verdict.", "Prompt", "PATH"
    )
    verdict_after: str | None = declare_option(
        None, "The text in a reply that precedes the verdict.", "Prompt", "TEXT"
    )
    messages: str | None = declare_option(
        None, "A column of chat messages, which are sent as turns.", "Prompt", "COLUMN"
    )
    label: str | None = declare_option(None, "The column of correct answers.", "Data", "COLUMN")
    positive: Scalar | None = declare_option(
        None, "The label for which the positive answer is correct.", "Data", "VALUE", str
    )
    group: str | None = declare_option(
        None, "Rows with the same value in this column are held out together.", "Data", "COLUMN"
    )
    candidate: str | None = declare_option(
        None, "The claim or question to judge.", "Data", "COLUMN"
    )
    context: str | None = declare_option(
        None, "The evidence that decides the candidate.", "Data", "COLUMN"
    )
    family: str | None = declare_option(
        None, "The kind of trial, for a breakdown.", "Data", "COLUMN"
    )
    segment: str | None = declare_option(
        None, "Give error rates for each value of this column.", "Data", "COLUMN"
    )
    difficulty: ValueList | None = declare_option(
        None, "A column that may predict the label by itself.", "Data", "COLUMN", list[str]
    )
    keep: ValueList | None = declare_option(
        None, "Also store this column with the run.", "Data", "COLUMN", list[str]
    )
    drop: ValueList | None = declare_option(
        None, "Exclude rows with this label.", "Data", "VALUE", list[str]
    )
    merge: ValueList | dict[Scalar, Scalar] | None = declare_option(
        None, "Count one label as another.", "Data", "FROM=TO", list[str]
    )
    sheet: str | None = declare_option(None, "A workbook's sheet.", "Data", "NAME")
    split: str | None = declare_option(
        None, "A data set's split, or the key of a JSON file's records.", "Data", "NAME"
    )
    encoding: str | None = declare_option(
        None, "The encoding of a file that is not Unicode, such as cp1252.", "Data", "NAME"
    )
    columns: str | list[str] | None = declare_option(
        None, "The column names of a file that has no header row.", "Data", "NAME,…", str
    )
    limit: int | None = declare_option(
        None, "Sample at most N trials, in whole groups.", "Data", "N", ge=1
    )
    seed: int = declare_option(0, "The seed of samples, folds and resamples.", "Data", "N", ge=0)
    labelled: bool = Field(default=True, description="False makes labels optional.")
    reply_column: str | None = declare_option(
        None, "The model's replies, or none.", "Data", "COLUMN"
    )
    margin_column: str | None = declare_option(
        None, "The model's margins, or none.", "Data", "COLUMN"
    )
    expanded: bool = declare_option(
        False, "logic: add a second foil to each proof.", "Built-in tasks"
    )
    corpus: str | Path | None = declare_option(
        None,
        "reasoning-flow: the corpus file, instead of the hub's.",
        "Built-in tasks",
        "FILE",
        Path,
    )
    keep_invalid: bool = declare_option(
        False, "reasoning-flow: keep the structure that does not follow.", "Built-in tasks"
    )


class ModelConfig(BaseConfig):
    """Where a model runs, and how prompts are formatted for it.

    Fields with `exclude` could contain credentials, so a run does not store them.
    """

    format: Format = declare_option(
        "auto", "auto is chat if the model has a chat template, else completion.", "Model"
    )
    revision: str | None = declare_option(
        None, "A branch, tag or commit on the hub.", "Model", "NAME"
    )
    device: str | None = declare_option(
        None, "cpu, cuda, cuda:1 or mps. Default: the fastest available.", "Model", "NAME"
    )
    dtype: str = declare_option(
        AUTO,
        f"{', '.join(PRECISIONS)}, or {AUTO} for the fastest that is accurate enough.",
        "Model",
        "NAME",
    )
    trust_remote_code: bool = declare_option(
        False, "Run code from the model's repository.", "Model"
    )
    chat_template: str | Path | None = declare_option(
        None, "A Jinja chat template to use instead of the model's.", "Model", "FILE", Path
    )
    template_arg: str | list[str] | dict[str, Any] | None = declare_option(
        None, "A variable of the chat template.", "Model", "KEY=VALUE", list[str]
    )
    server: str | None = declare_option(
        None,
        "An OpenAI-compatible server, instead of local weights.",
        "Server",
        "URL",
        exclude=True,
    )
    api_key_env: str | None = declare_option(
        None, "The environment variable that holds the API key.", "Server", "NAME", exclude=True
    )
    server_kind: str | None = declare_option(
        None, "The kind of server, where it cannot be detected.", "Server", "NAME"
    )
    extra_body: str | dict[str, Any] | None = declare_option(
        None, "A JSON object that is merged into each request.", "Server", "JSON", str, exclude=True
    )
    concurrency: int = declare_option(
        DEFAULT_CONCURRENCY,
        "The maximum number of concurrent requests.",
        "Server",
        "N",
        ge=1,
        le=256,
    )
    top_logprobs: int | None = declare_option(
        None, "The number of most likely first tokens to request.", "Server", "N", ge=2, le=10_000
    )
    timeout: float = declare_option(
        DEFAULT_TIMEOUT, "The timeout of one request.", "Server", "SECONDS", gt=0, le=86_400
    )
    ray: str | None = declare_option(
        None,
        "Run inference on a Ray cluster; local starts one on this machine.",
        "Cluster",
        "ADDRESS",
        exclude=True,
    )
    workers: int | None = declare_option(
        None,
        "Replicas of the model. Default: one for each GPU, else for each machine.",
        "Cluster",
        "N",
        ge=1,
    )

    @property
    def local_device(self) -> str | None:
        """The device of this process. With `ray`, "cuda" describes only the workers."""
        return None if self.ray is not None and self.device != "cpu" else self.device


class InferenceConfig(BaseConfig):
    """Which outputs are requested from a model."""

    max_new_tokens: int = declare_option(
        DEFAULT_NEW_TOKENS,
        "The maximum length of a reply; 0 generates no text.",
        "Inference",
        "N",
        ge=0,
        le=_MAX_GENERATED_TOKENS,
    )
    states: bool = declare_option(
        True, "Capture hidden states, which the probe needs.", "Inference"
    )
    layers: str | int | list[int | str] | None = declare_option(
        None,
        "Keep only these layers and the last, as in 8,16,20-24 or every-4.",
        "Inference",
        "LIST",
        str,
    )
    pooling: Pooling = declare_option(
        "auto",
        "mean also offers the probe each layer's mean over the input; auto does so for classes.",
        "Inference",
    )
    controls: bool = declare_option(
        True, "Run the controls that need another model pass.", "Inference"
    )
    encoder: ModelName = declare_option(
        DEFAULT_ENCODER, "The text encoder of the control.", "Inference", "MODEL"
    )
    shots: int = declare_option(
        0, "Show N worked examples, and compare with none.", "Inference", "N", ge=0
    )
    reason: bool = declare_option(
        False, "Let the model reason first, and compare with answering at once.", "Inference"
    )
    reason_tokens: int = declare_option(
        _DEFAULT_REASONING_TOKENS,
        "The token budget, if the model reasons first.",
        "Inference",
        "N",
        ge=0,
        le=_MAX_GENERATED_TOKENS,
    )
    repairs: RepairLevel = declare_option(
        "default",
        "all adds the repairs that take another pass; margins sends no extra request.",
        "Inference",
    )
    methods: Methods = ()

    @property
    def reasoning_budget(self) -> int:
        """The number of reasoning tokens. Setting `reason_tokens` implies `reason`."""
        return self.reason_tokens if self.reason or "reason_tokens" in self.model_fields_set else 0


class AnalysisConfig(BaseConfig):
    """How outputs are analyzed."""

    intervals: Intervals = declare_option(
        "default", "percentile is the plain bootstrap, which covers less than 95%.", "Analysis"
    )
    refit_permutations: int = declare_option(
        0, "Test the fitted rungs too, refitting them N times.", "Analysis", "N", ge=0, le=100_000
    )
    probe_c: Annotated[str | float | list[float], AfterValidator(_validate_c_values)] = (
        declare_option(
            DEFAULT_PROBE_C,
            "The probe's inverse L2 strength, or several to select among inside the folds.",
            "Analysis",
            "C,...",
            str,
        )
    )
    base_rate: float | None = declare_option(
        None,
        "The known fraction of true trials, for centring without labels.",
        "Analysis",
        "FRACTION",
        **RATE_BOUNDS,
    )
    class_prior: Annotated[str | list[float], AfterValidator(_validate_class_prior)] | None = (
        declare_option(
            None,
            "The known rate of each of several classes, for centring without labels.",
            "Analysis",
            "RATE,...",
            str,
        )
    )
    target_fpr: float | None = declare_option(
        None,
        "Also fit a threshold that stays under this false-positive rate.",
        "Guarantees",
        "FRACTION",
        **RATE_BOUNDS,
    )
    min_precision: float | None = declare_option(
        None, "Guarantee this precision.", "Guarantees", "FRACTION", **RATE_BOUNDS
    )
    min_recall: float | None = declare_option(
        None, "Guarantee this recall.", "Guarantees", "FRACTION", **RATE_BOUNDS
    )
    max_error: float | None = declare_option(
        None,
        "Guarantee this error rate among the rows that are answered.",
        "Guarantees",
        "FRACTION",
        **RATE_BOUNDS,
    )
    confidence: float = declare_option(
        0.95, "The probability that the guarantees hold.", "Guarantees", "FRACTION", ge=0.5, lt=1
    )
    methods: Methods = ()
