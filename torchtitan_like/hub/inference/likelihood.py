"""How likely a model in training finds some text, in any layout."""

from collections.abc import Callable, Sequence
from typing import Any

from torchtitan_like.callback import TrainState
from torchtitan_like.hub.inference.sampling import prompt_ids, text_ids
from torchtitan_like.protocols import Pair, Score

Scorer = Callable[[Sequence[Pair]], list[Score]]


def score(trainer: TrainState, pairs: Sequence[tuple[str, str] | Pair]) -> list[Score]:
    """Score pairs of a context and its continuation, as text or ids. Every rank must call it with the same pairs.

    Each result has the continuation's `log_probability`, and `is_greedy` if greedy decoding would write it.
    """
    ids: list[Any] = [encode_pair(trainer.tokenizer, *pair) if isinstance(pair[0], str) else pair for pair in pairs]
    return trainer.runner.score(ids, trainer.config.training.seq_len_at(trainer.step))


def encode_pair(tokenizer: Any, context: str, continuation: str) -> Pair:
    """As lm-evaluation-harness does: together, with the white space between them in the continuation."""
    start = context_ids(tokenizer, context.rstrip()) if context else []
    if start:
        return start, context_ids(tokenizer, context + continuation)[len(start) :]
    first, ids = empty_context(tokenizer), text_ids(tokenizer, context + continuation)
    return [first], ids[1:] if ids[:1] == [first] else ids


def empty_context(tokenizer: Any) -> int:
    """BOS, whether or not the tokenizer starts texts with it; or else EOS."""
    bos = getattr(tokenizer, "bos_id", None)
    return prompt_ids(tokenizer, "")[0] if bos is None else bos


def context_ids(tokenizer: Any, text: str) -> list[int]:
    """As `prompt_ids`, but an empty text gets no token that the tokenizer would not give it."""
    return prompt_ids(tokenizer, text) if text else list(getattr(tokenizer, "start_ids", []))
