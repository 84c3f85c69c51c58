"""The shortest token sequences that tell answers apart, for any tokenizer."""

from collections import Counter, defaultdict
from collections.abc import Sequence

TokenIds = tuple[int, ...]


def find_unique_prefixes(
    forms_by_answer: Sequence[Sequence[TokenIds]], unknown_id: object = None
) -> tuple[tuple[TokenIds, ...], ...]:
    """Truncate each form to its shortest prefix that starts no form of another answer.

    A form that has no such prefix stays whole. With two answers it is dropped instead, because a
    logit bias and the readout need a token that decides each form.
    """
    indices_by_prefix = group_by_prefix(forms_by_answer)
    form_counts = Counter(ids for forms in forms_by_answer for ids in {*forms})

    def truncate_form(ids: TokenIds) -> TokenIds:
        prefixes = (ids[:end] for end in range(1, len(ids) + 1))
        whole_form = ids if len(forms_by_answer) > 2 and form_counts[ids] == 1 else ()
        return next(
            (prefix for prefix in prefixes if len(indices_by_prefix[prefix]) == 1), whole_form
        )

    # Surface forms that truncate to the same tokens count once.
    return tuple(
        tuple(
            ids for ids in dict.fromkeys(map(truncate_form, forms)) if ids and unknown_id not in ids
        )
        for forms in forms_by_answer
    )


def group_by_prefix(forms_by_answer: Sequence[Sequence[TokenIds]]) -> dict[TokenIds, set[int]]:
    """Return, for each prefix of a form, the indices of the answers with a form that it starts."""
    indices_by_prefix: defaultdict[TokenIds, set[int]] = defaultdict(set)
    for index, forms in enumerate(forms_by_answer):
        for ids in forms:
            for end in range(len(ids) + 1):
                indices_by_prefix[ids[:end]].add(index)
    return indices_by_prefix
