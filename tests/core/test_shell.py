import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from yeasayer.core.shell import join_shell_words

WORDS = st.text(st.sampled_from("\t\n\x1b'\\$ a0é\u202e") | st.characters(codec="utf-8")).filter(
    lambda word: "\0" not in word
)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(WORDS, min_size=1, max_size=4))
@example(["--prompt", "It's\t{claim}\n\\t"])
def test_join_shell_words_is_printable_and_round_trips_through_bash(words):
    arguments = join_shell_words(words)
    assert arguments.replace("\n", "").isprintable()
    output = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {arguments}"])
    assert output.decode().split("\0")[:-1] == words
