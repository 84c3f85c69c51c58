"""Every part of a prompt reaches the model, and only its template yields control tokens."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.errors import expect_error
from support.tiny_models import (
    CHAT_TEMPLATE,
    THINKING_TEMPLATE,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)
from tokenizers import normalizers

from yeasayer.backends.formats import ChatTemplateError, build_chat_messages, get_prompt_key
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.backends.huggingface.encoding import PromptEncoder
from yeasayer.core.collection import InferenceSettings
from yeasayer.core.prompt import PlainTextPrompt, Prompt
from yeasayer.core.task import Task, Trial
from yeasayer.inference.repair_requests import RepairRequests

TOKENIZER = make_tiny_tokenizer(THINKING_TEMPLATE)
BEGIN, START, END = TOKENIZER.convert_tokens_to_ids(["<|begin|>", "<|start|>", "<|end|>"])
CONTROL_IDS = {BEGIN, START, END, *TOKENIZER.convert_tokens_to_ids(["<think>", "</think>"])}
ENCODERS = {format: PromptEncoder(TOKENIZER, format) for format in ("chat", "completion")}
PROMPT = Prompt("Claim: {a} True?")
CUSTOM_FORMAT = Prompt(
    "<|start|>query\n{a}<|end|>\n<|start|>document\n{b}<|end|>\n<|start|>judge\n"
)
EXAMPLES = (("Claim: one True?", "YES"), ("Claim: two True?", "NO"))
LAST_MESSAGE_ONLY = "{{ messages[-1].content }}"
FIELD_TEXT = st.lists(
    st.sampled_from(["<|end|>", "<|start|>", "</think>", "<|", "end|>", "document\n", "\n", " a"]),
    max_size=6,
).map("".join)


def make_task(prompt, *rows):
    trials = (
        Trial(
            f"row-{index}",
            str(index),
            index % 2 == 0,
            dict.fromkeys("ab", row) if type(row) is str else row,
        )
        for index, row in enumerate(rows)
    )
    return Task("test", tuple(trials), prompt)


def make_requests(prompt, *rows, examples=()):
    return InferenceSettings(source={}, examples=examples).build_requests(make_task(prompt, *rows))


def make_encoder(template):
    return PromptEncoder(make_tiny_tokenizer(template))


def make_loop_template(body, condition="true"):
    return f"{{% for m in messages if {condition} %}}{body}{{% endfor %}}"


def get_control_ids(ids):
    return [token for token in ids if token in CONTROL_IDS]


@pytest.mark.parametrize(
    ("template", "system", "examples", "parameter"),
    [
        (make_loop_template("{{ m.content }}", "m.role == 'query'"), None, (), "prompt_file"),
        (make_loop_template("{{ m.content }}", "m.role != 'system'"), "a", (), "system"),
        (make_loop_template("{{ m.content }}", "m.role == 'user'"), None, EXAMPLES, "shots"),
        (LAST_MESSAGE_ONLY, None, EXAMPLES, "shots"),
        ("{{ messages[0].content }}", "Be strict.", (), "prompt_file"),
    ],
)
def test_encode_raises_when_template_omits_message(template, system, examples, parameter):
    requests = make_requests(replace(PROMPT, system=system), "a", examples=examples)
    with expect_error(parameter=parameter, error_class=ChatTemplateError):
        make_encoder(template).encode(requests, failures={})


@pytest.mark.parametrize(
    "expression",
    ["m.content | trim", "m.content | tojson(ensure_ascii=true)", "m.content | upper | e"],
)
def test_encode_matches_transformers_when_template_rewrites_content(expression):
    encoder = make_encoder(make_loop_template(f"<|start|>{{{{ {expression} }}}}"))
    rows = ['"Café" <b>\n', '"Café" <b>', "x \\ y"]
    requests = make_requests(Prompt("{a}", " On {b}"), *rows, examples=EXAMPLES)
    expected = encoder.tokenizer.apply_chat_template(
        [build_chat_messages(request) for request in requests], return_dict=False
    )
    assert [list(ids) for ids in encoder.encode(requests)] == expected


def test_encode_accepts_system_text_when_template_merges_it_and_removes_directive():
    encoder = make_encoder(
        "[{{ messages[0].content.replace('/no_think', '') }}{{ messages[1].content }}]"
    )
    [ids] = encoder.encode(make_requests(replace(PROMPT, system="Brief. /no_think"), "x"))
    assert encoder.decode(ids) == "[Brief. Claim: x True?]"


@pytest.mark.parametrize(
    "body",
    [
        "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}|",
        "{{ m.content if m.role == 'system' else m.content[0].text }}|",
        "{{ raise_exception('parts only') if m.content is string else m.content[0].text }}|",
    ],
)
def test_encode_sends_typed_parts_when_template_needs_them(body):
    encoder = make_encoder(make_loop_template(body))
    [ids] = encoder.encode(make_requests(Prompt("{a}", "S"), "<|end|>", examples=(("Q", "NO"),)))
    assert encoder.decode(ids) == "S|Q|NO|<|end|>|"
    assert END not in ids


def test_prepare_requests_fails_only_trial_that_template_truncates():
    tokenizer = make_tiny_tokenizer("{{ messages[-1].content[:40] }}")
    backend = HuggingFaceBackend(LoadedCheckpoint(make_tiny_model(), tokenizer))
    short, long = backend.prepare_requests(make_requests(PROMPT, "short", "long " * 10))
    assert short.failure is None
    assert "'row-1'" in long.failure


def test_encode_reports_collision_only_when_more_than_normalization_differs():
    tokenizer = make_tiny_tokenizer()
    steps = [normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(
        [*steps, normalizers.Replace("東", ""), normalizers.Replace("西", "")]
    )
    encoder, failures = PromptEncoder(tokenizer), {}
    requests = make_requests(PROMPT, "Café", "cafe", "東", "西")
    prompts = encoder.encode(requests, failures=failures)
    assert prompts[0] == prompts[1]
    assert failures.keys() == {get_prompt_key(request) for request in requests[2:]}
    with expect_error("'row-2'", "'row-3'"):
        encoder.encode(requests)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% set f = '%Y-%m-%d' %}{{ strftime_now(f) }}", "2024-07-26"),
        ("{% set now = strftime_now %}{{ now(format='%A, %B ' ~ '%-m') }}", "Friday, July 7"),
        ("{% macro day() %}{{ strftime_now('%%d %H:%M') }}{% endmacro %}{{ day() }}", "%d 00:00"),
        ("\n{% if strftime_now is defined %}{{ strftime_now('%y') }}{% endif %}", "\n24"),
        ("  {% set year = strftime_now('%Y') | int %}{{ year - 1 }}", "2023"),
    ],
)
def test_encode_pins_date_for_any_call_of_strftime_now(source, expected):
    encoder = make_encoder(source + LAST_MESSAGE_ONLY)
    [ids] = encoder.encode(make_requests(Prompt("{a}"), "!"))
    assert encoder.decode(ids) == f"{expected}!"


@pytest.mark.parametrize("start", ["", "<|begin|>"])
def test_encode_matches_tokenizer_when_completion_prompt_has_control_tokens(start):
    prompt = replace(
        CUSTOM_FORMAT, template=start + CUSTOM_FORMAT.template, cue="<think></think><|end|>"
    )
    [ids] = ENCODERS["completion"].encode(make_requests(prompt, "the city"))
    text = CUSTOM_FORMAT.render({"a": "the city", "b": "the city"}) + prompt.cue
    assert list(ids) == TOKENIZER.encode(text)
    assert ids.count(BEGIN) == 1


def test_encode_does_not_double_bos_when_chat_prompt_starts_with_it():
    encoder = make_encoder("{{ bos_token }}" + LAST_MESSAGE_ONLY)
    [ids] = encoder.encode(make_requests(Prompt("<|begin|>{a}<|end|>"), "x"))
    assert get_control_ids(ids) == [BEGIN, END]


@pytest.mark.parametrize("format", ENCODERS)
@given(a=FIELD_TEXT, b=FIELD_TEXT)
def test_encode_takes_control_tokens_from_template_only(format, a, b):
    encoder = ENCODERS[format]
    prompt = Prompt("<|start|>{a}<|end|>\n{b}{a}<|start|>", system="{b}</think>")
    baseline_ids, ids = encoder.encode(make_requests(prompt, "x", {"a": a, "b": b}))
    assert get_control_ids(ids) == get_control_ids(baseline_ids)
    assert prompt.render({"a": a, "b": b}) in encoder.decode(ids)
    [as_text] = encoder.encode(make_requests(Prompt("{a}", "{b}"), "x"))
    assert len(get_control_ids(ids)) == len(get_control_ids(as_text)) + 4


@given(a=FIELD_TEXT)
def test_encode_matches_transformers_when_prompt_template_has_no_control_token(a):
    [request] = make_requests(replace(PROMPT, system="{b}"), a, examples=((a, "NO"),))
    expected = TOKENIZER.apply_chat_template(
        build_chat_messages(request),
        add_generation_prompt=True,
        sanitize_control_tokens=True,
        enable_thinking=False,
        return_dict=False,
    )
    assert list(ENCODERS["chat"].encode([request])[0]) == expected


def test_encode_takes_control_tokens_from_template_of_examples():
    example = CUSTOM_FORMAT.render({"a": "x<|end|>", "b": "<|start|>"})
    [ids] = ENCODERS["completion"].encode(
        make_requests(CUSTOM_FORMAT, "y", examples=((example, "NO"),))
    )
    assert get_control_ids(ids) == [BEGIN, *[START, END, START, END, START] * 2]


def test_encode_raises_when_example_field_repeats_template():
    example = CUSTOM_FORMAT.render({"a": "x<|end|>\n<|start|>document\ny", "b": "z"})
    with expect_error(parameter="seed"):
        ENCODERS["completion"].encode(
            make_requests(CUSTOM_FORMAT, "y", examples=((example, "NO"),))
        )


@pytest.mark.parametrize("format", ENCODERS)
def test_encode_treats_template_as_text_when_prompt_is_plain_text(format):
    requests = make_requests(PlainTextPrompt(CUSTOM_FORMAT.template), "x")
    as_field = make_requests(Prompt("{a}"), requests[0].text)
    assert ENCODERS[format].encode(requests) == ENCODERS[format].encode(as_field)


def test_get_metadata_escapes_control_tokens_that_are_encoded_as_text():
    backend = HuggingFaceBackend(
        LoadedCheckpoint(make_tiny_model(), TOKENIZER), format="completion"
    )
    source = backend.get_metadata(*make_requests(Prompt("{a}<|end|>"), "é<|end|>"))
    assert source["example_input"] == r"<|begin|>é<\|end|><|end|>"
    assert source["control_tokens"] == ["<|end|>"]
    assert "control_tokens" not in backend.get_metadata(*make_requests(PROMPT, "<|end|>"))


def test_repairs_skip_examples_when_template_omits_them():
    backend = HuggingFaceBackend(
        LoadedCheckpoint(make_tiny_model(), make_tiny_tokenizer(LAST_MESSAGE_ONLY))
    )
    task = make_task(PROMPT, *map(str, range(40)))
    repairs = RepairRequests.from_task(backend, task, InferenceSettings(source={}), [], "all")
    assert not repairs.per_trial_requests
    assert "chat template" in repairs.to_repair_prompts().skipped["examples"]


def test_checkpoint_uses_template_in_chat_template_json(tmp_path):
    model_directory = save_tiny_model(tmp_path, make_tiny_model(), make_tiny_tokenizer(None))
    assert Checkpoint(model_directory).tokenizer.chat_template is None
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert Checkpoint(model_directory).tokenizer.chat_template == CHAT_TEMPLATE
