from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.core.prompt import Prompt


def test_render_preserves_braces_that_are_not_fields():
    prompt = Prompt('Reply as {"ok": true}. {{kept}} {claim} {}', system="On {topic}.")
    assert prompt.columns == ("topic", "claim")
    assert prompt.render({"claim": "C"}) == 'Reply as {"ok": true}. {kept} C {}'
    assert prompt.render_system({"topic": "T"}) == "On T."


@settings(derandomize=True)
@given(st.text(), st.text("{}ab\\1"))
def test_render_does_not_expand_fields_inside_values(first, second):
    assert Prompt("{a}|{b}").render({"a": second, "b": first}) == f"{second}|{first}"


@settings(derandomize=True)
@given(st.text("{}ab ._0", max_size=20))
def test_render_needs_only_listed_columns(template):
    prompt = Prompt(template)
    rendered = prompt.render(dict.fromkeys(prompt.columns, "#"))
    assert ("#" in rendered) == bool(prompt.columns)
