"""How many bytes of text the tokens of a `tokenizer.json` stand for, which gives the bits per byte."""

import re

import numpy as np

from torchtitan_like.data.encoding.tokenizer import HuggingFaceTokenizer


class ByteCounts:
    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        vocabulary, decoder = tokenizer.backend.get_vocab(), str(tokenizer.backend.decoder)
        self.sizes = np.zeros(tokenizer.vocab_size, np.int64)
        self.sizes[list(vocabulary.values())] = [_size(token, decoder) for token in vocabulary]
        for id, added in tokenizer.backend.get_added_tokens_decoder().items():
            self.sizes[id] = 0 if added.special else len(added.content.encode())

        spaces = ("\u0120",) if "ByteLevel" in decoder else ("\u2581", " ", "<0xE2>")
        self._starts_with_space = np.zeros(tokenizer.vocab_size, bool)
        self._starts_with_space[[id for token, id in vocabulary.items() if token.startswith(spaces)]] = True

        alone, after_special = tokenizer.encode_with_specials(["a", tokenizer.settings["eos_token"] + "a"])
        start = tokenizer.start_ids[-1] if tokenizer.start_ids else tokenizer.eos_id
        self._adds_space = np.zeros(tokenizer.vocab_size, bool)
        """For each id, whether the tokenizer puts a space before the text that follows it."""
        self._adds_space[list(tokenizer.special_tokens.values())] = self.sizes[np.asarray(after_special)].sum() > 1
        self._adds_space[start] = self.sizes[np.asarray(alone, np.int64)].sum() > 1

    def count(self, tokens: np.ndarray, before: np.ndarray) -> int:
        """A space that the tokenizer itself puts before a text, or after a special token, is no byte of the text."""
        added_spaces = self._adds_space[before] & self._starts_with_space[tokens]
        return int(self.sizes[tokens].sum() - added_spaces.sum())


def _size(token: str, decoder: str) -> int:
    if "ByteLevel" in decoder:  # Each character of the token stands for one byte.
        return len(token)
    if "WordPiece" in decoder:
        return len(f" {token}".removeprefix(" ##").encode())
    # SentencePiece spells a space and a bare byte its own way, and early BPE the end of a word.
    return len(re.sub(r"\u2581|^<0x\w\w>$|</w>$", " ", token).encode())
