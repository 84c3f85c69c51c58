"""Generate foils by permuting the true answers within small blocks.

Each answer in a block occurs in one true and one false claim, so holding out a whole block never
separates the two. If they were separated, a classifier would learn the inverted label of each
answer.
"""

import random
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Claim[Subject: Hashable, Answer: Hashable]:
    block: int
    subject: Subject
    answer: Answer
    label: bool


def generate_balanced_claims[Subject: Hashable, Answer: Hashable](
    true_answers: Mapping[Subject, Answer], block_size: int, rng: random.Random
) -> list[Claim[Subject, Answer]]:
    """Return a true and a false claim per subject, with the foil taken from the same block.

    Subjects may have equal answers, but never within a block. If `block_size` does not divide the
    number of subjects, the remainder enlarges the blocks.
    """
    subjects_by_answer: defaultdict[Answer, list[Subject]] = defaultdict(list)
    for subject in rng.sample(list(true_answers), len(true_answers)):
        subjects_by_answer[true_answers[subject]].append(subject)
    block_count = len(true_answers) // block_size
    if block_size < 2 or any(
        len(subjects) > block_count for subjects in subjects_by_answer.values()
    ):
        raise ValueError(f"Too few distinct answers to fill blocks with block_size={block_size}.")

    # Round-robin assignment sends adjacent subjects, and so equal answers, to different blocks.
    ordered_subjects = [
        subject
        for answer_subjects in rng.sample(
            list(subjects_by_answer.values()), len(subjects_by_answer)
        )
        for subject in answer_subjects
    ]
    claims = []
    for block in range(block_count):
        cycle = ordered_subjects[block::block_count]
        rng.shuffle(cycle)
        for subject, foil_subject in zip(cycle, cycle[1:] + cycle[:1], strict=True):
            claims.append(Claim(block, subject, true_answers[subject], True))
            claims.append(Claim(block, subject, true_answers[foil_subject], False))
    return claims
