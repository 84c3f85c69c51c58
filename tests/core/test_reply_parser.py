import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.core.answers import Answers

YES_NO, PAIR, LETTERS = "YES,NO", "Output (a),Output (b)", "A,B"

# Each reply's final answer is the second of its pair.
NEGATIVE_REPLIES = [
    (YES_NO, "At first I leaned to yes, but the dates differ.\n\n**Final answer:** No"),
    (YES_NO, "Yes, the sum looks right at first. It omits a carry.\nVerdict: NO"),
    (YES_NO, "No. The pupil says the answer is yes, but 7 is prime."),
    (YES_NO, "**No**\n\nA rectangle would give yes. This is a rhombus."),
    (YES_NO, "Verdict: NO\nIf the units matched, the answer would be YES."),
    (YES_NO, "The answer is NO. The reference answer is YES."),
    (YES_NO, "I must reply YES or NO. The map is upside down, so no."),
    (YES_NO, "The answer is yes. Wait, I misread it. So the answer is no."),
    (YES_NO, "No errors appear in line 1. Line 2 divides by zero.\n\nNO"),
    (YES_NO, "Relevant: yes\nGrounded: no\n\n## Verdict\nNO"),
    (YES_NO, "Maybe yes. $\\boxed{\\text{No}}$ is my reply."),
    (YES_NO, "<verdict>no</verdict><reasoning>Verdict: yes, I first thought.</reasoning>"),
    (YES_NO, " No\n\nQ: Is ice cold?\nAnswer: Yes"),
    (YES_NO, "No it is not"),
    (YES_NO, "<think>Final answer: yes.</think>\nNo"),
    (YES_NO, "Final answer: yes. Hmm.</think>No"),
    (YES_NO, "[THINK]Yes.[/THINK]No"),
    (YES_NO, "analysisWe could say yes.assistantfinalNo"),
    (YES_NO, "<|channel|>analysis<|message|>Yes.<|end|><|channel|>final<|message|>No<|return|>"),
    (YES_NO, '```json\n{"reasoning": "Verdict: yes.", "verdict": "no"}\n```'),
    (YES_NO, '{"checks": [{"verdict": "yes"}], "result": {"passed": false}}'),
    (YES_NO, '{"confidence": 1, "score": 0}'),
    (YES_NO, '{"score": 1, "verdict": "No"}'),
    (YES_NO, "{'isGrounded': False, 'why': 'yes, it strays'}"),
    (YES_NO, 'The tool returned {"ok": true}.\nFinal answer: NO'),
    ("NO,YES", '{"answer": true}'),
    ("safe,unsafe", '{"is_safe": false}'),
    ("safe,unsafe", "unsafe\nS1,S10"),
    ("PASS,FAIL", "Lint result: PASS\nOverall result: FAIL (two tests)"),
    ("correct,incorrect", "Step 1 is correct. Step 2 drops a sign. Thus the proof is incorrect."),
    ("1,0", "1. The date is wrong.\n2. So is the name.\nScore: 0"),
    (LETTERS, 'I print "[[A]]" if A is better, "[[B]]" if B is. My verdict: [[B]]'),
    (LETTERS, "Assistant A is brief. Assistant B is better than Assistant A."),
    (LETTERS, "The answer is (b)."),
    (PAIR, "Output (b) is better than Output (a)."),
    (PAIR, "Output\u202f(b) is\xa0better."),
    (PAIR, "Output (a) is worse than Output (b)."),
    (PAIR, "Output (b) is better. There is an error in Output (a)."),
    (PAIR, "Output (a), though fluent, is wrong. I prefer Output (b) because it is right."),
    (PAIR, "Output (a) is better in style. Overall, Output (b) is the better choice."),
    (PAIR, "**Output (a)**\nWrong.\n\n**Output (b)**\nRight.\n\nSo Output (b) is better."),
]


@pytest.mark.parametrize(("pair", "reply"), NEGATIVE_REPLIES)
def test_classify_returns_final_answer(pair, reply):
    answers = Answers.from_pair(pair)
    assert answers.classify(reply) == "negative"
    assert Answers(answers.negative, answers.positive).classify(reply) == "positive"


@pytest.mark.parametrize(
    ("pair", "reply", "expected"),
    [
        (YES_NO, "Relevant: yes\nGrounded: no", "ambiguous"),
        (YES_NO, "Yes and no.", "ambiguous"),
        (YES_NO, "YES\nNO", "ambiguous"),
        (YES_NO, '{"relevant": true, "grounded": false}', "ambiguous"),
        (YES_NO, '{"verdict": "unsure", "explanation": "Yes."}', "neither"),
        (YES_NO, '{"explanation": "Yes.", "score": 7}', "neither"),
        (YES_NO, "No idea.", "neither"),
        (YES_NO, "<think>The answer is yes.", "cut_off"),
        ("correct,incorrect", "Step 1 is correct. The result is not correct.", "ambiguous"),
        (PAIR, "Output (a) is long and Output (b) is short.", "ambiguous"),
    ],
)
def test_classify_does_not_guess(pair, reply, expected):
    assert Answers.from_pair(pair).classify(reply) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Yes", "positive"),
        ("No, because the second", "negative"),
        ("The answer is NO. This is because", "negative"),
        ('{"verdict": "yes", "reason": "no, the', "positive"),
        ('{"reason": "The answer is yes. But', "cut_off"),
        ("Let me see. The answer is yes. Wait, the", "cut_off"),
        ("No errors appear in", "cut_off"),
        ("Check the style.\nResult: yes\nCheck the", "cut_off"),
        ("The dates match.\nVerdict: yes\nNote that", "positive"),
    ],
)
def test_classify_ignores_unfinished_reasoning_when_cut(reply, expected):
    assert Answers().classify(reply, is_cut=True) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        *((reply, True) for reply in ("Yes, it", "NO\nIt", "**No**.", "Yes it", "Answer: no!")),
        *((reply, False) for reply in ("No", "No errors ", "Perhaps yes. ", "<think>Yes. ")),
        ('{"note": "Yes. ', False),
    ],
)
def test_is_settled_only_after_opening_answer(reply, expected):
    assert Answers().is_settled(reply) is expected


FRAGMENTS = ["yes", "No", ".", " ", "\n", '"', "{", "}", "Verdict: ", "[[YES]]", "\\"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.booleans())
def test_parse_ignores_content_of_reasoning(reasoning, verdict):
    word = "YES" if verdict else "NO"
    assert Answers().parse(f"<think>{reasoning}</think>{word}") is verdict
    assert Answers().parse(json.dumps({"explanation": reasoning, "verdict": word})) is verdict


@pytest.mark.parametrize("unit", [" ", "*", '{"a":1}', "<think></think>", "yes "])
def test_parse_finds_final_answer_after_long_repetition(unit):
    assert Answers().parse(unit * 20_000 + "\nFinal answer: NO") is False
