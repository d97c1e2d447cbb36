"""`Encoder` is what the data needs of any tokenizer. This file has the two that every run saves or uses."""

from __future__ import annotations

import json
import os
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers

from torchtitan_like.data.cache import digest
from torchtitan_like.data.encoding.bpe import byte_level_bpe
from torchtitan_like.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan_like.data.encoding.byte_counts import ByteCounts
    from torchtitan_like.data.images.processor import ImageProcessor

END_OF_TEXT = "<|endoftext|>"
NAMED_TEMPLATES = "additional_chat_templates"
"""The folder in which `transformers` saves all but the default template, and the setting that holds them here."""
Ids = Sequence[int] | np.ndarray


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def templates_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a tokenizer's chat templates by name."""
    source = settings.get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source} | settings.get(NAMED_TEMPLATES, {})
    return ({"default": source} if isinstance(source, str) else {}) | settings.get(NAMED_TEMPLATES, {})


def named_tokens(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the spellings under each setting that names special tokens, in the order of `transformers`."""
    keys = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    found = {}
    for key in filter(settings.get, [*keys, "additional_special_tokens", "extra_special_tokens"]):
        value = settings[key]
        tokens = [value] if key in keys else value.values() if isinstance(value, dict) else value
        spellings = [token.get("content") if isinstance(token, dict) else token for token in tokens]
        found[key] = [spelling for spelling in spellings if isinstance(spelling, str)]
    return found


class Encoder(ABC):
    """What preparing data needs of a tokenizer. A special token's spelling in a text stays text."""

    vocab_size: int
    bos_id: int | None
    """What an empty context stands for: EOS, where the tokenizer has no BOS. See `start_ids` for what begins a text."""
    eos_id: int | None
    images: ImageProcessor | None = None
    """It is set for a model that reads images, by the spec's `build_image_processor_fn` or `build_tokenizer_fn`."""

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        """Several threads may call it at once."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def token_bytes(self) -> np.ndarray:
        """Return how many bytes of text each id stands for, which is 0 for special tokens."""

    @abstractmethod
    def _identity(self) -> Any:
        """Return everything that decides which ids a text gets."""

    @cached_property
    def start_ids(self) -> list[int]:
        """What comes before every text and prompt."""
        return self._own_bos()

    def _own_bos(self) -> list[int]:
        return [] if self.bos_id is None or self.bos_id == self.eos_id else [self.bos_id]

    @cached_property
    def fingerprint(self) -> str:
        start = [] if self.start_ids == self._own_bos() else [self.start_ids]
        return digest(self._identity(), self.bos_id, self.eos_id, *start)

    def encode(self, text: str, *, add_bos: bool = False, add_eos: bool = False) -> list[int]:
        """Return the ids of a text. A BOS is added only where the tokenizer has one of its own."""
        ids = np.asarray(self.encode_batch([text])[0], dtype=np.int64).tolist()
        start = self._own_bos() if add_bos else []
        return start + ids + ([self.eos_id] if add_eos and self.eos_id is not None else [])

    @cached_property
    def _sizes(self) -> np.ndarray:
        return self.token_bytes()

    def count_bytes(self, tokens: np.ndarray, before: np.ndarray) -> int:
        """Count the bytes of text that the tokens stand for. `before` has the token that precedes each."""
        return int(self._sizes[tokens].sum())

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The ids of the special tokens, by their spellings."""
        return {}

    def encode_with_specials(self, texts: list[str]) -> Sequence[Ids]:
        """Do as `encode_batch`, but read a special token's spelling as that token."""
        splitter, encoded = re.compile(f"({any_of(self.special_tokens).pattern})"), []
        for parts in map(splitter.split, texts):
            arrays = list(self.encode_batch(parts[::2]))
            for place, spelling in enumerate(parts[1::2]):
                arrays[place] = np.append(arrays[place], self.special_tokens[spelling])
            encoded.append(np.concatenate(arrays, dtype=np.int64, casting="unsafe"))
        return encoded

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The special tokens, and other markers that the vocabulary holds whole, such as `<think>`."""
        return self.special_tokens

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The tokens of which a chat template builds its turns."""
        return self.special_tokens

    @cached_property
    def stop_ids(self) -> list[int]:
        """What ends an answer: EOS, and the tokens that the chat template ends one with."""
        ids, settings = [] if self.eos_id is None else [self.eos_id], getattr(self, "settings", {})
        controls = any_of(self.control_tokens)
        for name in templates_of(settings).keys() & {"default", "tool_use"}:
            from torchtitan_like.data.encoding.chat_template import ChatTemplate

            with suppress(ConfigError):  # A run on plain text needs no working template.
                ends, within = ChatTemplate(settings, controls, name).answer_ends(controls)
                ids += map(self.control_tokens.__getitem__, ends - within)
        return [*ids[:1], *sorted(set(ids[1:]) - set(ids[:1]))]


class HuggingFaceTokenizer(Encoder):
    """A `tokenizer.json`, with the `tokenizer_config.json` that names its EOS and may hold a chat template."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
        self.backend, self.settings = backend, dict(settings)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # Despite its name: encode their spellings as ordinary text.
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        backend.add_special_tokens([settings[key] for key in ("bos_token", "eos_token") if settings.get(key)])
        self.eos_id = backend.token_to_id(settings["eos_token"])
        self.bos_id = backend.token_to_id(settings.get("bos_token") or settings["eos_token"])
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.path: Path | None = None
        """The tokenizer.json that it was read from."""

    @cached_property
    def start_ids(self) -> list[int]:
        text = self._parsing_backend.encode(self.settings["eos_token"])  # A token that it surely has.
        return text.ids[: text.sequence_ids.index(0)]

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("I", encoding.ids) for encoding in encodings]  # Takes a list twice as fast as numpy does.

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token.content: id for id, token in self.backend.get_added_tokens_decoder().items() if token.special}

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder().items()
        return {token.content: id for id, token in added if token.special or re.match(r'[^\w\s"]\S', token.content)}

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The special tokens, and the added ones that a template writes, except paired tags such as `<think>`."""
        added, written = self.added_tokens, "".join(templates_of(self.settings).values())
        tags = {tag for end in added if end.startswith("</") for tag in (end, f"<{end[2:]}")}
        return {name: id for name, id in added.items() if name in written and name not in tags} | self.special_tokens

    @cached_property
    def _parsing_backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.backend.to_str())  # A copy, which does match special tokens.

    def encode_with_specials(self, texts: list[str]) -> Sequence[Ids]:
        return [
            array("I", each.ids) for each in self._parsing_backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([int(id) for id in ids], skip_special_tokens=False)

    def token_bytes(self) -> np.ndarray:
        return self._byte_counts.sizes

    def count_bytes(self, tokens: np.ndarray, before: np.ndarray) -> int:
        return self._byte_counts.count(tokens, before)

    @cached_property
    def _byte_counts(self) -> ByteCounts:
        from torchtitan_like.data.encoding.byte_counts import ByteCounts

        return ByteCounts(self)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files that `AutoTokenizer` and `load_tokenizer` read."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        backend, settings = self._to_save()
        (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
        if self.images:
            self.images.save(folder)

    def _to_save(self) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
        """No saved setting may make `transformers` depart from tokenizer.json, as a model's own class would."""
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        stale = {"auto_map", "added_tokens_decoder", "add_bos_token", "add_eos_token", NAMED_TEMPLATES}
        stale |= {key for key, tokens in named_tokens(self.settings).items() if not added.issuperset(tokens)}
        settings = {key: value for key, value in self.settings.items() if key not in stale}
        if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 takes only a table there.
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if NAMED_TEMPLATES in self.settings:
            templates = templates_of(self.settings).items()
            settings["chat_template"] = [{"name": name, "template": template} for name, template in templates]
        if hasattr(self.backend.pre_tokenizer, "add_prefix_space"):
            settings["add_prefix_space"] = self.backend.pre_tokenizer.add_prefix_space
        inputs = ["input_ids", "attention_mask"]  # transformers 4 would add token_type_ids, which models refuse.
        return self.backend, settings | {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}

    def _identity(self) -> Any:
        return self.backend.to_str()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the backend forgets `encode_special_tokens`."""
        return type(self), (self.backend, self.settings), {"images": self.images}


class RankedTokenizer(Encoder):
    """A vocabulary of byte strings in merge order, which is saved by converting it to a byte-level BPE."""

    def __init__(self, ranks: dict[bytes, int], specials: dict[str, int], pattern: str | None, bos: str, eos: str):
        self.ranks, self.specials, self.pattern = ranks, specials, pattern
        self.settings = {"bos_token": bos, "eos_token": eos}
        self.bos_id, self.eos_id = specials[bos], specials[eos]
        self._spellings = {id: token for token, id in ranks.items()}
        self._spellings.update({id: token.encode() for token, id in specials.items()})
        self.vocab_size = max(self._spellings) + 1

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._spellings.get(int(id), b"") for id in ids).decode(errors="replace")

    def token_bytes(self) -> np.ndarray:
        sizes = np.zeros(self.vocab_size, np.int64)
        sizes[list(self.ranks.values())] = [len(token) for token in self.ranks]
        return sizes

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return self.specials

    def converted(self) -> HuggingFaceTokenizer:
        own_bos = self.settings["bos_token"] if self.bos_id != self.eos_id else None
        backend = byte_level_bpe(self.ranks, self.specials, self.pattern, own_bos)
        return HuggingFaceTokenizer(backend, self.settings)

    def save(self, folder: str | os.PathLike[str]) -> None:
        self.converted().save(folder)

    def _identity(self) -> Any:
        return self.ranks, self.pattern


class ByteTokenizer(RankedTokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    def __init__(self) -> None:
        super().__init__({bytes([id]): id for id in range(256)}, {END_OF_TEXT: 256}, None, END_OF_TEXT, END_OF_TEXT)

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def as_encoder(tokenizer: Any) -> Encoder | None:
    if tokenizer is None or isinstance(tokenizer, Encoder):
        return tokenizer
    from torchtitan_like.data.encoding.outside import OutsideTokenizer

    return OutsideTokenizer(tokenizer)


def token_ids(tokenizer: Any) -> dict[str, int | None]:
    """Return the ids of `bos`, `eos` and `pad` of any tokenizer."""
    pads = named_tokens(getattr(tokenizer, "settings", {})).get("pad_token")
    pad = getattr(tokenizer, "added_tokens", {}).get(pads[0]) if pads else None
    return {"bos": getattr(tokenizer, "bos_id", None), "eos": getattr(tokenizer, "eos_id", None), "pad": pad}
