"""Other ways to read a tokenizer's files. Weights keep the one that they were trained with."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from torchtitan_like.console import notice, quiet
from torchtitan_like.data.encoding.bpe import starting_with
from torchtitan_like.data.encoding.tokenizer import HuggingFaceTokenizer, templates_of
from torchtitan_like.data.encoding.tokenizer_files import (
    TEMPLATE_KEYS,
    add_declared_tokens,
    backend_and_settings,
    from_json,
    name_bos_and_eos,
)

OWN_POST_PROCESSOR = "original_post_processor"
"""In a saved tokenizer_config.json: what `AlwaysBos` replaced in tokenizer.json, so that it can be read back."""


class AlwaysBos(HuggingFaceTokenizer):
    """Both releases started each text with BOS, even if the tokenizer itself adds none."""

    @cached_property
    def start_ids(self) -> list[int]:
        return self._own_bos()

    def _to_save(self) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
        """Other programs are to start a text as training did."""
        backend, settings = super()._to_save()
        bos = self.settings["bos_token"] if self.start_ids else None
        in_template = bos and bos in "".join(templates_of(settings).values())  # A chat would then get two.
        if not in_template and backend.encode("a").ids != self.encode("a", add_bos=True):
            settings[OWN_POST_PROCESSOR] = json.loads(text := backend.to_str())["post_processor"]
            backend = tokenizers.Tokenizer.from_str(text)
            backend.post_processor = starting_with(bos, self.bos_id or 0)
        return backend, settings


def with_fingerprint(today: Any, fingerprint: str) -> HuggingFaceTokenizer | None:
    with quiet():
        earlier = next((each for each in _readings(today.path) if each.fingerprint == fingerprint), None)
    if earlier:
        notice(f"These weights keep the tokens that they were trained with: {_difference(earlier, today)}.")
        templates = {key: today.settings[key] for key in TEMPLATE_KEYS if key in today.settings}
        earlier.settings = {key: x for key, x in earlier.settings.items() if key not in TEMPLATE_KEYS} | templates
    return earlier


def _readings(path: Path) -> Iterator[HuggingFaceTokenizer]:
    yield from_json(path)  # As on a machine without `transformers`.
    yield as_released(path, adds_declared=True)  # 2f84b1c
    yield as_released(path, adds_declared=False)  # 0.1.0


def as_released(path: Path, adds_declared: bool) -> AlwaysBos:
    backend, settings = backend_and_settings(path)
    if OWN_POST_PROCESSOR in settings:
        table = json.loads(backend.to_str()) | {"post_processor": settings.pop(OWN_POST_PROCESSOR)}
        backend = tokenizers.Tokenizer.from_str(json.dumps(table))
    name_bos_and_eos(backend, settings, path)
    if adds_declared:
        add_declared_tokens(backend, settings, path.parent)
    tokenizer = AlwaysBos(backend, settings)
    tokenizer.path = path
    return tokenizer


def _difference(earlier: HuggingFaceTokenizer, today: HuggingFaceTokenizer) -> str:
    if earlier.vocab_size < today.vocab_size:
        return "they lack the tokens that only the tokenizer's config adds, so they stay text"
    if earlier.start_ids != today.start_ids:
        return f"each text starts with {earlier.decode(earlier.start_ids) or 'no BOS'}"
    return f"those of {earlier.path} as it stands"
