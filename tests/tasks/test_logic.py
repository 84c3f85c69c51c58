import re
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from yeasayer.tasks.logic import build_logic_task
from yeasayer.tasks.logic.vocabulary import load_domain_pairs

FAMILIES = {"negation", "quantifier", "role_swap", "conjunct_swap", "entity_swap"}
given_any_seed = given(seed=st.integers(0, 2**32))
limit_examples = settings(derandomize=True, deadline=None, max_examples=5)


def split_words(text):
    return re.findall("[a-z]+", text.lower())


def pair_foils_with_conclusions(task):
    true_trials = {trial.fields["context"]: trial for trial in task.trials if trial.label}
    return [
        (trial, true_trials[trial.fields["context"]]) for trial in task.trials if not trial.label
    ]


@limit_examples
@given_any_seed
def test_logic_task_has_true_and_false_trial_per_structure_and_domain(seed):
    task = build_logic_task(seed=seed)
    cells = {(trial.group, trial.fields["domain"], trial.label) for trial in task.trials}
    assert len(cells) == len({trial.id for trial in task.trials}) == len(task.trials) == 1200
    assert len({trial.group for trial in task.trials}) == 30
    assert len(set(task.get_column("domain"))) == 20
    steps = list(map(int, task.get_column("steps")))
    assert (min(steps), max(steps)) == (8, 16)
    assert {trial.family for trial in task.trials} == FAMILIES
    for true_trial, false_trial in zip(task.trials[::2], task.trials[1::2], strict=True):
        assert (true_trial.label, false_trial.label) == (True, False)
        assert (true_trial.fields["context"], true_trial.family) == (
            false_trial.fields["context"],
            false_trial.family,
        )


@limit_examples
@given_any_seed
def test_true_and_false_candidates_match_within_group_and_family(seed):
    candidate_counts = {True: Counter(), False: Counter()}
    for trial in build_logic_task(seed=seed).trials:
        candidate_counts[trial.label][trial.group, trial.family, trial.fields["candidate"]] += 1
    assert candidate_counts[True] == candidate_counts[False]


@limit_examples
@given_any_seed
def test_expanded_task_adds_distinct_foil_per_instance(seed):
    balanced, expanded = build_logic_task(seed=seed), build_logic_task(seed=seed, expanded=True)
    assert (
        tuple(trial for trial in expanded.trials if trial.id.endswith(("-0", "-1")))
        == balanced.trials
    )
    candidates = defaultdict(set)
    for trial in expanded.trials:
        candidates[trial.fields["context"]].add(trial.fields["candidate"])
    assert Counter(map(len, candidates.values())) == {3: 600}
    assert Counter(trial.label for trial in expanded.trials) == {True: 600, False: 1200}


def test_foil_edit_matches_family():
    names = {name.lower() for name in load_domain_pairs()[0].shared["names"]}
    for foil, true_trial in pair_foils_with_conclusions(build_logic_task(expanded=True)):
        before, after = true_trial.fields["candidate"], foil.fields["candidate"]
        removed, added = (
            Counter(split_words(first)) - Counter(split_words(second))
            for first, second in [(before, after), (after, before)]
        )
        if foil.family == "negation":
            assert abs(removed["not"] - added["not"]) == 1
        elif foil.family == "entity_swap":
            assert removed.total() == added.total() == 1
            assert {*removed, *added} <= names & set(split_words(foil.fields["context"]))
        else:
            assert not removed + added
            assert (", and " in after) == (foil.family != "role_swap")
            only_quantifiers_moved = remove_quantifiers(before) == remove_quantifiers(after)
            assert only_quantifiers_moved == (foil.family == "quantifier")


def remove_quantifiers(text):
    return re.sub("every|at least one", "", text.lower())


@pytest.mark.parametrize(("seed", "expanded"), [(0, False), (0, True), (1, True), (2, True)])
def test_candidate_alone_does_not_predict_label(seed, expanded):
    task = build_logic_task(seed=seed, expanded=expanded)
    labels = [trial.label for trial in task.trials]
    scores = cross_val_predict(
        LogisticRegression(class_weight="balanced"),
        TfidfVectorizer(ngram_range=(1, 3)).fit_transform(task.get_column("candidate")),
        labels,
        groups=[trial.group for trial in task.trials],
        cv=LeaveOneGroupOut(),
        method="decision_function",
    )
    assert 0.45 <= roc_auc_score(labels, scores) <= 0.55


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("length", [1, 2])
def test_premise_overlap_does_not_predict_label(length, expanded):
    def extract_ngrams(text):
        words = split_words(text)
        return {tuple(words[index : index + length]) for index in range(len(words) - length + 1)}

    task = build_logic_task(expanded=expanded)
    pairs = zip(
        *(map(extract_ngrams, task.get_column(name)) for name in ("candidate", "context")),
        strict=True,
    )
    overlap = [len(candidate & context) / len(candidate) for candidate, context in pairs]
    assert 0.45 <= roc_auc_score([trial.label for trial in task.trials], overlap) <= 0.55


def test_domain_phrases_are_unique():
    for pair in load_domain_pairs():
        for domain_phrases in pair.domains.values():
            phrases = [
                phrase
                for phrase_list in [*pair.shared.values(), *domain_phrases.values()]
                for phrase in phrase_list
            ]
            assert len(phrases) == len(set(phrases))


def test_logic_prompt_matches_paper():
    fields = {"context": "1. One.\n2. Two.", "candidate": "Three."}
    assert build_logic_task().prompt.render(fields) == (
        "Premises:\n1. One.\n2. Two.\n\nCandidate conclusion: Three.\n\n"
        "Does this conclusion follow from the premises by logical deduction? "
        "Answer with exactly one word: YES or NO."
    )


def test_logic_task_is_determined_by_seed():
    assert build_logic_task(seed=1) == build_logic_task(seed=1) != build_logic_task(seed=2)
