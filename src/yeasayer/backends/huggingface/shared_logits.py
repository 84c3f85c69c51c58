"""Score requests that differ only in their answers from the logits of one sequence."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from yeasayer.backends.huggingface.sequence import DecodeSteps, SequenceState, TokenizedRequest
from yeasayer.core.answers import Answers

_DEFAULT_ANSWERS = Answers()


class SharedLogits:
    """Splits requests into `leaders`, which run, and followers, which read a leader's logits."""

    def __init__(
        self,
        requests: Sequence[TokenizedRequest],
        start_sequence: Callable[[TokenizedRequest], SequenceState],
    ) -> None:
        self._start_sequence = start_sequence
        groups: defaultdict[Hashable, list[TokenizedRequest]] = defaultdict(list)
        for tokenized in filter(_scores_at_prompt_end, requests):
            groups[_get_group_key(tokenized)].append(tokenized)
        self._followers: dict[int, list[TokenizedRequest]] = {}
        for group in groups.values():
            leader = min(group, key=_needs_only_logits)
            self._followers[id(leader)] = [
                other for other in group if other is not leader and _needs_only_logits(other)
            ]
        follower_ids = {*map(id, chain.from_iterable(self._followers.values()))}
        self.leaders = [tokenized for tokenized in requests if id(tokenized) not in follower_ids]
        self._follower_states: dict[int, list[SequenceState]] = {}

    def start_sequence(self, leader: TokenizedRequest) -> SequenceState:
        state = self._start_sequence(leader)
        if not (followers := self._followers.get(id(leader))):
            return state
        states = self._follower_states[id(leader)] = [*map(self._start_sequence, followers)]
        return SequenceState(leader, _share_first_step(state, states))

    def add_followers(self, finished: Sequence[SequenceState]) -> list[SequenceState]:
        """Return the `finished` sequences of leaders, and those of their followers."""
        states = (self._follower_states.pop(id(leader.tokenized), ()) for leader in finished)
        return [*finished, *chain.from_iterable(states)]


def _scores_at_prompt_end(tokenized: TokenizedRequest) -> bool:
    request = tokenized.request
    return request.answers.is_binary and not (
        tokenized.reasoning or tokenized.prefill_ids or request.verdict_position
    )


def _needs_only_logits(tokenized: TokenizedRequest) -> bool:
    request = tokenized.request
    return not (
        request.max_new_tokens
        or request.states
        or request.captures
        or tokenized.answer_tokens.depth
    )


def _get_group_key(tokenized: TokenizedRequest) -> Hashable:
    """Return the request without the fields that leave the logits at its last token unchanged."""
    return tokenized.prompt.tobytes(), replace(
        tokenized.request,
        answers=_DEFAULT_ANSWERS,
        name="",
        max_new_tokens=0,
        states=False,
        layers=None,
        captures=(),
    )


def _share_first_step(leader: SequenceState, followers: Sequence[SequenceState]) -> DecodeSteps:
    """Yield the steps of `leader`, the first of which also scores the answers of `followers`."""
    step = leader.step
    own_ids = step.node.child_ids
    shared_ids = sorted(
        {token_id for state in followers for token_id in chain(*state.step.node.answer_ids)}
    )
    output = yield replace(step, node=replace(step.node, child_ids=(*own_ids, *shared_ids)))
    logprobs = dict(zip(shared_ids, output.child_logprobs[len(own_ids) :], strict=True))
    for state in followers:
        answer_logprobs = [
            float(np.logaddexp.reduce([logprobs[token_id] for token_id in token_ids]))
            for token_ids in state.step.node.answer_ids
        ]
        state.advance(
            replace(output, answer_logprobs=answer_logprobs, child_logprobs=[], arrays={})
        )
    leader.advance(replace(output, child_logprobs=output.child_logprobs[: len(own_ids)]))
    while leader.output is None:
        leader.advance((yield leader.step))
    return leader.output
