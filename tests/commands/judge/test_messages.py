"""Judge transcripts with the chat template of a rule, and sweep the turn that follows them."""

import json

import numpy as np
import polars as pl
import pytest
from support.errors import expect_error
from support.mock_server import MODEL, MockServer
from support.tiny_models import make_answering_model, make_tiny_tokenizer

import yeasayer
from yeasayer import Judge

# It rejects a placeholder, which is a user turn.
TEMPLATE = (
    "{% for m in messages %}{% if m.role not in ['query', 'document'] %}"
    "{{ raise_exception('Unknown role') }}{% endif %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}{{ task }}<|start|>assistant\n"
)
PAIRS = [
    [{"role": "query", "content": "A city"}, {"role": "document", "content": f"It is {n * 37}."}]
    for n in range(40)
]


@pytest.fixture(name="audited", scope="module")
def audit_transcripts(tmp_path_factory):
    """Return the model and its audit. The template's file no longer exists."""
    model, directory = (make_answering_model(), make_tiny_tokenizer()), tmp_path_factory.mktemp("a")
    (template_path := directory / "template.jinja").write_text(TEMPLATE)
    options = {"messages": "pair", "chat_template": template_path, "template_arg": "task=Relevant?"}
    options |= {"states": False, "out": directory / "run", "progress": False}
    rows = pl.DataFrame({"pair": PAIRS})
    margins = yeasayer.collect(model, rows, labelled=False, **options).outputs.margins
    result = yeasayer.audit(model, rows.with_columns(label=margins > np.median(margins)), **options)
    template_path.unlink()
    return model, result


def test_rule_holds_template_text_and_no_path(audited):
    folder = audited[1].folder
    prompt = json.loads((folder / "threshold.json").read_text())["prompt"]
    assert (prompt["messages"], prompt["chat_template"]) == ("pair", TEMPLATE)
    assert prompt["template_args"] == {"task": "Relevant?"}
    for filename in ("threshold.json", "result.json", "report.html"):
        assert str(folder.parent) not in (folder / filename).read_text()


def test_judge_reproduces_margins_and_skips_malformed_transcripts(audited, tmp_path):
    model, result = audited
    chats = [[{"content": "No role"}], [], [{"role": "user", "content": "Hello"}], *PAIRS[:3]]
    judge = Judge(result.folder, model=model, messages="chat", store=False)
    judge.write([{"chat": chat} for chat in chats], tmp_path / "out.jsonl", progress=False)
    verdicts = pl.read_ndjson(tmp_path / "out.jsonl")
    assert verdicts["doubt"].to_list() == ["invalid", "empty", "invalid", None, None, None]
    assert verdicts["margin"][3:].to_list() == pytest.approx(result.table["margin"][:3], abs=1e-5)


def test_judge_raises_when_model_differs(audited):
    other_model = make_answering_model(seed=1), make_tiny_tokenizer()
    with expect_error("revision"):
        Judge(audited[1].folder, model=other_model, store=False)({"pair": PAIRS[0]})


def test_sweep_sends_each_phrasing_after_the_transcript(tmp_path):
    phrasings = ["Was that rude?", "Was that impolite?"]
    (grid := tmp_path / "grid.toml").write_text(f"phrasings = {json.dumps(phrasings)}")
    turns = [{"role": "assistant", "content": "Go away."}]
    chats = [[{"role": "user", "content": f"Hello {n}"}, *turns] for n in range(20)]
    rows = [{"chat": chat, "label": index % 2} for index, chat in enumerate(chats)]
    with MockServer() as server:
        result = yeasayer.sweep(
            MODEL, rows, grid=grid, messages="chat", server=server.url, progress=False
        )
    sent_messages = [call.body["messages"] for call in server.generations]
    for phrasing in phrasings:
        assert [*chats[0], {"role": "user", "content": phrasing}] in sent_messages
    assert "--messages chat" in result.recommendation.command
