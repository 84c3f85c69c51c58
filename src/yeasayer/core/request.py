"""The inference request that a backend receives."""

from dataclasses import dataclass

from yeasayer.core.answers import Answers
from yeasayer.core.prompt import PromptSegments
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.core.steering import Steering

# Up to this budget, decoding stops as soon as a reply opens with an answer.
MAX_SHORT_REPLY_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Request:
    """A rendered prompt and the outputs to compute for it.

    Attributes:
        name: Identifies the trial in messages. It affects neither the output nor the cache key.
        answer_prefix: Appended to the text, in completion format only.
        examples: Few-shot (prompt, reply) pairs that precede the text.
        max_new_tokens: Maximum tokens to decode greedily; 0 computes only the margin.
        states: Whether to capture every layer's hidden state at the last input token and, if text
            is decoded, at the answer token.
        layers: The layers whose states are stored, in the syntax of `parse_layer_selection`.
        reasoning_tokens: The token budget for reasoning before the answer; 0 disables reasoning.
        skips_thinking: A local model answers at once, even if its template leads into thinking.
        stop: Stop strings. If any are set, generation is open-ended: it ends before the first of
            them, and does not stop early at a complete answer.
        prefill: A forced start of the reply. Outputs for the last input token are then taken at the
            last token of the prefill. With `verdict_position`, it is the start of the text in
            which the verdict is located, and its control tokens are parsed.
        captures: Additional arrays to return: any of `MEAN`, `HEADS`, `LOGITS` and `LIKELIHOOD`.
        temperature: If above 0, the reply is sampled from the full vocabulary, with a seed derived
            from the prompt and `sample`.
        segments: Which parts of `text` and `system` are literal template text. A local model parses
            control tokens there and in `answer_prefix`. With None, they all stay text.
        transcript: Chat messages, as JSON, that follow the system text and the examples. `text` is
            then a further user turn, unless it is empty.
        verdict_position: Where the reply has its verdict; None for its first token. The reply is
            decoded up to there, within `max_new_tokens`, and the log-probabilities and states are
            taken at the token that decides the verdict.
        exit_layer: If set, a local language model runs only the layers below it. The output then
            has no log-probabilities or text, and only that layer's row of `LAST_INPUT` and of each
            of `captures`.
    """

    text: str
    answers: Answers
    name: str = ""
    system: str | None = None
    answer_prefix: str = ""
    examples: tuple[tuple[str, str], ...] = ()
    max_new_tokens: int = 0
    states: bool = False
    layers: str | None = None
    reasoning_tokens: int = 0
    stop: tuple[str, ...] = ()
    prefill: str = ""
    captures: tuple[str, ...] = ()
    temperature: float = 0.0
    sample: int = 0
    steering: Steering | None = None
    segments: PromptSegments | None = None
    verdict_position: VerdictPosition | None = None
    skips_thinking: bool = False
    transcript: str | None = None
    exit_layer: int | None = None

    @property
    def needs_weights(self) -> bool:
        return bool(self.prefill or self.captures or self.temperature or self.steering)

    @property
    def needs_full_reply(self) -> bool:
        """Whether the token budget leaves room to correct an opening answer."""
        return not self.stop and self.max_new_tokens > MAX_SHORT_REPLY_TOKENS
