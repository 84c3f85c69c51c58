"""Validate the fields that a user adds to each request, and merge them into a body."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from yeasayer.backends.openai_api.server_kinds import ServerKind
from yeasayer.backends.template_options import TemplateOptions
from yeasayer.core.errors import InputError, check_unicode

RequestBody = dict[str, Any]

MAX_EXTRA_BODY_LENGTH = 1 << 20
# These constrain the reply's format. Their keys are the user's own names, not parameters.
GRAMMAR_FIELDS = frozenset(
    {"response_format", "structured_outputs", "json_schema", "grammar", "format", "regex", "ebnf"}
    | {"guided_json", "guided_regex", "guided_choice", "guided_grammar"}
)
_RESERVED_FIELDS = {
    "is set from the model's name and the prompt": (
        "model models messages prompt input input_ids questions system suffix raw echo "
        "continue_final_message add_generation_prompt"
    ),
    "is set by --chat-template": "chat_template template",
    "is set by --max-new-tokens": "max_tokens max_completion_tokens n_predict num_predict",
    "is set by --top-logprobs": "logprobs top_logprobs n_probs logprob_token_ids",
    "would change the log-probabilities, or the reply that they belong to": (
        "temperature top_p top_k min_p typical_p samplers mirostat dynatemp_range logit_bias "
        "presence_penalty frequency_penalty repetition_penalty repeat_penalty bad_words "
        "allowed_token_ids post_sampling_probs custom_logit_processor logits_processors watermark "
        "n best_of use_beam_search stop stop_token_ids stop_regex min_tokens ignore_eos stream "
        "stream_options return_token_ids return_tokens_as_token_ids include_reasoning"
    ),
    "would truncate prompts silently": "truncate truncate_prompt_tokens shift transforms",
}
_SECRET_NAME = re.compile(
    r"api[-_]?key|access[-_]?key|secret|password|credential|authorization|(?:^|[-_])(?:token|salt)$",
    re.I,
)
_TEMPLATE_FIELDS_BY_KIND: dict[ServerKind, tuple[str, ...]] = {
    "vllm": ("chat_template", "chat_template_kwargs"),
    "sglang": ("chat_template_kwargs",),
    "llama-server": ("chat_template_kwargs",),
}
# Ollama's native API ignores every other field.
_OLLAMA_FIELDS = ("response_format", "format", "think", "options", "keep_alive", "tools")


def parse_extra_body(option: str | Mapping[str, Any] | None, api_key: str | None) -> RequestBody:
    """Return `option` as a JSON object. Errors quote no value, since one may be a secret."""
    if option is None:
        return {}
    try:
        if isinstance(option, str) and len(option) <= MAX_EXTRA_BODY_LENGTH:
            option = json.loads(option)
        encoded = json.dumps(option, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"--extra-body is not valid JSON: {error}.") from None
    if len(encoded) > MAX_EXTRA_BODY_LENGTH:
        raise InputError(f"--extra-body exceeds {MAX_EXTRA_BODY_LENGTH:,} characters.")
    check_unicode(encoded)
    body = json.loads(encoded)
    if not isinstance(body, dict):
        raise InputError('--extra-body must be a JSON object, such as {"seed": 1}.')
    _check_secrets(body, api_key)
    options = body.get("options")
    names = [*body, *(options if isinstance(options, dict) else ())]
    for reason, reserved_names in _RESERVED_FIELDS.items():
        for name in names:
            if name in reserved_names.split():
                raise InputError(f"--extra-body cannot set {name!r}, which {reason}. Remove it.")
    return body


def build_server_fields(
    extra_body: RequestBody, template: TemplateOptions, kind: ServerKind
) -> RequestBody:
    """Return `extra_body` and `template` as the fields that a server of `kind` reads."""
    for flag, name, value in (
        ("--chat-template", "chat_template", template.source),
        ("--template-arg", "chat_template_kwargs", dict(template.arguments)),
    ):
        if not value:
            continue
        if name not in _TEMPLATE_FIELDS_BY_KIND.get(kind, ()):
            kinds = [other for other, names in _TEMPLATE_FIELDS_BY_KIND.items() if name in names]
            raise InputError(
                f"{flag} can be sent only to {', '.join(kinds)}, and this server's kind is "
                f"{kind!r}. Configure the template on the server, or correct --server-kind."
            )
        extra_body = merge_bodies(extra_body, {name: value})
    return _convert_for_ollama(extra_body) if kind == "ollama" else extra_body


def merge_bodies(body: RequestBody, overrides: RequestBody) -> RequestBody:
    """Return `body` updated with `overrides`. An object in both is merged, not replaced."""
    return body | {
        name: body[name] | value
        if isinstance(value, dict) and isinstance(body.get(name), dict)
        else value
        for name, value in overrides.items()
    }


def _check_secrets(body: RequestBody, api_key: str | None) -> None:
    problem = None
    if name := next(filter(_SECRET_NAME.search, _iterate_parameter_names(body)), None):
        problem = f"its field {name!r} names a secret"
    elif api_key and api_key in _iterate_words(body):
        problem = "it contains the API key"
    if problem:
        raise InputError(
            f"--extra-body is stored with the results, and {problem}. Remove it; --api-key-env "
            "sends a key without storing it."
        )


def _iterate_parameter_names(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield name
            if name not in GRAMMAR_FIELDS and name not in ("tools", "chat_template_kwargs"):
                yield from _iterate_parameter_names(item)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_parameter_names(item)


def _iterate_words(value: object) -> Iterator[str]:
    """Yield each word of each string in `value`, such as the key in "Bearer KEY"."""
    if isinstance(value, str):
        yield from value.split()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_words(item)


def _convert_for_ollama(extra_body: RequestBody) -> RequestBody:
    if name := next((name for name in extra_body if name not in _OLLAMA_FIELDS), None):
        raise InputError(
            f"--extra-body sets {name!r}, which Ollama's native API ignores. It reads "
            f"{', '.join(_OLLAMA_FIELDS)}."
        )
    body = dict(extra_body)
    match body.pop("response_format", None):
        case None | {"type": "text"}:
            return body
        case {"type": "json_object"}:
            return body | {"format": "json"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return body | {"format": schema}
    raise InputError(
        "For Ollama, response_format in --extra-body must have the type json_object, or the type "
        "json_schema with json_schema.schema."
    )
