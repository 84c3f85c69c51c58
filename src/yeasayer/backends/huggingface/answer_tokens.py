"""Find the tokens that distinguish the answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from yeasayer.backends.answer_paths import TokenIds as TokenIds
from yeasayer.backends.answer_paths import find_unique_prefixes, group_by_prefix
from yeasayer.backends.huggingface.encoding import PromptEncoder
from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError, format_values

# The number of tokens at the end of a prompt that can change how the next word is tokenized.
CONTEXT_TOKEN_COUNT = 4


@dataclass(frozen=True, slots=True)
class AnswerTrieNode:
    """A position where next-token probabilities are needed to score the answers.

    Attributes:
        prefix_ids: The tokens between the prompt and this position.
        answer_indices: The class indices of the answers that this position can decide.
        answer_ids: For each of those answers, the next tokens that decide for it.
        child_ids: Next tokens that lead to another node.
        complete_index: The answer that `prefix_ids` spell in full, as "card" where another answer
            is "card_arrival". Every token outside `answer_ids` and `child_ids` decides for it.
        reachable_indices: The answers that this node or a descendant can decide.
    """

    prefix_ids: TokenIds = ()
    answer_indices: tuple[int, ...] = ()
    answer_ids: tuple[TokenIds, ...] = ()
    child_ids: TokenIds = ()
    complete_index: int | None = None
    reachable_indices: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class AnswerTokens:
    """The trie of the answers' surface forms.

    Attributes:
        paths: Each answer's forms, truncated to the shortest prefix that no other answer has.
        nodes: By `prefix_ids`, in depth-first order.
    """

    paths: tuple[tuple[TokenIds, ...], ...]
    nodes: Mapping[TokenIds, AnswerTrieNode]

    @property
    def depth(self) -> int:
        """The maximum number of tokens that scoring appends to the context."""
        return max(map(len, self.nodes))

    @classmethod
    def from_context(
        cls,
        context_ids: Sequence[int],
        answers: Answers,
        encoder: PromptEncoder,
        *,
        lead: str = "",
        lead_ids: TokenIds = (),
    ) -> AnswerTokens:
        """Tokenize `answers` as continuations of `context_ids`, the end of a prompt.

        Args:
            lead: Text between the context and the answer, which may share a token with the answer.
            lead_ids: `lead` as the model generated it. Answers that follow these tokens count too.
        """
        context = encoder.decode(context_ids)

        def encode_forms(forms: Sequence[str]) -> list[TokenIds]:
            # Pooled forms have their own variants with a leading space.
            prefix = lead if answers.exact else lead.removesuffix(" ")
            if lead and answers.exact:
                forms = (forms[0].strip(),)
            encoded = [encoder.encode_continuation(context, prefix + form) for form in forms]
            if lead_ids:
                encoded += [
                    lead_ids + encoder.encode_continuation(context + lead, form) for form in forms
                ]
            return encoded

        paths = find_unique_prefixes(
            [*map(encode_forms, answers.surface_forms)], encoder.tokenizer.unk_token_id
        )
        if not all(paths):
            words = [word for word, forms in zip(answers.words, paths, strict=True) if not forms]
            raise InputError(
                f"The model's tokenizer cannot distinguish {answers.positive!r} from "
                f"{answers.negative!r}: one is a prefix of the other, or is not in the "
                "vocabulary. Choose other --answers."
                if answers.is_binary
                else f"The model's tokenizer cannot distinguish {format_values(words)} from the "
                "other answers: their tokens are the same, or are not in the vocabulary. Choose "
                "other --answers."
            )
        return cls(paths, _build_nodes(paths))


def _build_nodes(paths: Sequence[Sequence[TokenIds]]) -> dict[TokenIds, AnswerTrieNode]:
    prefixes = {ids[:end] for forms in paths for ids in forms for end in range(len(ids))}
    child_ids: dict[TokenIds, list[int]] = {prefix: [] for prefix in sorted(prefixes)}
    for prefix in filter(None, child_ids):
        child_ids[prefix[:-1]].append(prefix[-1])
    answer_ids: defaultdict[TokenIds, dict[int, list[int]]] = defaultdict(dict)
    complete_indices = {}
    for index, forms in enumerate(paths):
        for ids in forms:
            if ids in prefixes:
                complete_indices[ids] = index
            else:
                answer_ids[ids[:-1]].setdefault(index, []).append(ids[-1])
    indices_by_prefix = group_by_prefix(paths)
    return {
        prefix: AnswerTrieNode(
            prefix,
            answer_indices=tuple(answer_ids[prefix]),
            answer_ids=tuple(map(tuple, answer_ids[prefix].values())),
            child_ids=tuple(children),
            complete_index=complete_indices.get(prefix),
            reachable_indices=tuple(sorted(indices_by_prefix[prefix])),
        )
        for prefix, children in child_ids.items()
    }
