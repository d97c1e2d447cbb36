"""Generating text with a whole, unsplit model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import accepts, is_causal
from torchtitan_like.model.probes import Probes
from torchtitan_like.nn import KVCache

Pick = Callable[[Tensor], Tensor]
"""Logits [..., vocabulary] to sampled ids [...]."""
_CACHES: WeakKeyDictionary[nn.Module, tuple[int, bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sampling:
    """How `generate` and `sample` pick tokens. A `temperature` of 0 always takes the likeliest."""

    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int = 0
    """Keep this many of the likeliest tokens; 0 keeps all."""
    top_p: float = 1.0
    """Of those, keep the fewest whose probabilities add up to this."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name, is_valid, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "more than 0, and at most 1"),
            ("seed", 0 <= self.seed < 2**63, "from 0 to 2^63 - 1"),
        ):
            if not is_valid:
                raise ConfigError(f"{name} = {getattr(self, name)} must be {wanted}")

    def probabilities(self, logits: Tensor) -> Tensor:
        logits = (logits - logits.amax(-1, keepdim=True)).double() / self.temperature
        if not self.top_k and self.top_p == 1:
            return logits.softmax(-1)
        best, ids = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        shares = best.softmax(-1)
        best = best.masked_fill(shares.cumsum(-1) - shares >= self.top_p, -math.inf)
        return torch.zeros_like(logits).scatter(-1, ids, best.softmax(-1))

    def picker(self, vocab_size: int) -> Pick:
        """It never gives an id from `vocab_size` on, and draws from a generator of its own, on the CPU."""
        generator = torch.Generator().manual_seed(self.seed)

        def pick(logits: Tensor) -> Tensor:
            known = logits[..., :vocab_size].float().nan_to_num()  # A diverged model gives nonsense, not an error.
            if self.temperature == 0:
                return known.argmax(-1)
            rows = self.probabilities(known.cpu()).reshape(-1, known.shape[-1])
            return torch.multinomial(rows, 1, generator=generator).view(known.shape[:-1]).to(logits.device)

        return pick


def can_generate(model: nn.Module) -> bool:
    return offered(model, "generate") is not None or is_causal(model)


def text_ids(tokenizer: Any, text: str) -> list[int]:
    """In a prompt, as in `transformers`, a special token's spelling is that token."""
    parse = getattr(tokenizer, "encode_with_specials", None)
    return [int(id) for id in (parse([text])[0] if parse else tokenizer.encode(text))]


def prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    """As lm-evaluation-harness has them: behind what the tokenizer starts a text with, unless it is spelled out."""
    ids, bos = text_ids(tokenizer, prompt), getattr(tokenizer, "bos_id", None)
    own_bos = [] if bos is None or bos == getattr(tokenizer, "eos_id", None) else [bos]
    start = getattr(tokenizer, "start_ids", own_bos)
    if ids or start:
        return ids if ids[: len(start)] == start else start + ids
    if bos is None:
        raise ConfigError("the prompt is empty, and the tokenizer has no BOS to start from; give a prompt")
    return [bos]


def generate(
    model: nn.Module,
    tokenizer: Any,
    prompt: str | list[int],
    max_new_tokens: int,
    sampling: Sampling = Sampling(),
    window: int | None = None,
    stops: Sequence[str] = (),
    slide: bool = False,
    images: tuple[dict[str, Tensor], dict[str, Tensor]] | None = None,
) -> str:
    """Return the text that follows `prompt`, up to a stop token or one of the texts in `stops`.

    The model sees at most `window` tokens. With `slide` it always sees that many, and otherwise, which is faster, at
    least half of them. `images` are the further inputs of the prompt's ids, and those of its images.
    """
    if not can_generate(model):
        raise ConfigError(f"{type(model).__name__} is not causal, so it needs generate(prompt, max_new_tokens, pick)")
    ids, was_training = prompt_ids(tokenizer, prompt) if isinstance(prompt, str) else prompt, model.training
    new: list[int] = []
    stop_ids = getattr(tokenizer, "stop_ids", [getattr(tokenizer, "eos_id", None)])
    pick = sampling.picker(tokenizer.vocab_size)
    try:
        if images:
            from torchtitan_like.hub.inference.images import ids_after_images

            may_cache = _may_cache(model.eval(), max_new_tokens)
            following = ids_after_images(model, (ids, *images), max_new_tokens, pick, window, may_cache)
        else:
            following = _next_ids(model.eval(), ids, max_new_tokens, pick, window, slide)
        for id in following:
            if id in stop_ids:
                break
            new.append(id)
            if any(stop and stop in tokenizer.decode(new) for stop in stops):
                break
    finally:
        model.train(was_training)
    # Decoded alone, a SentencePiece continuation would lose its first space.
    before, whole = tokenizer.decode(ids), tokenizer.decode(ids + new)
    text = whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new)
    return min([text, *(text.partition(stop)[0] for stop in stops if stop)], key=len)


def _may_cache(model: nn.Module, length: int) -> bool:
    """Whether the model has a cache, and predicts the same with it. The answer is kept for as many tokens."""
    checked, holds = _CACHES.get(model, (0, accepts(model, "cache")))
    if holds and checked < length:
        if objection := Probes(model, checked := max(16, 2 * length)).objection("cached_generation"):
            notice(f"Generating without the cache, which is slow: {objection}.")
        _CACHES[model] = checked, (holds := not objection)
    return holds


@torch.no_grad()
def _next_ids(
    model: nn.Module, prompt: list[int], count: int, pick: Pick, window: int | None, slide: bool
) -> Iterator[int]:
    """A model's own `generate(prompt [1, n], count, pick)` returns [1, n + count]."""
    device, ids, window = next(model.parameters()).device, list(prompt), window or len(prompt) + count
    if sampler := offered(model, "generate"):
        yield from sampler(torch.tensor([prompt], device=device), count, pick)[0, -count:].tolist()
        return
    cache, unseen = KVCache() if _may_cache(model, min(window, len(ids) + count)) else None, ids[-window:]
    for _ in range(count):
        if cache is not None and cache.length + len(unseen) > window:  # Keys cannot slide, so begin anew from half.
            cache, unseen = None if slide else KVCache(), ids[-max(1, window // 2) :]
        tokens = torch.tensor([ids[-window:] if cache is None else unseen], device=device)
        logits = model(tokens) if cache is None else model(tokens, cache=cache)
        unseen = [int(pick(logits[0, -1]))]
        ids += unseen
        yield ids[-1]
