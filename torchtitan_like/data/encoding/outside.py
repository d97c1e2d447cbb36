"""Making an `Encoder` of a spec's own tokenizer."""

import inspect
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from torchtitan_like.data.encoding.tokenizer import Encoder, Ids


class OutsideTokenizer(Encoder):
    """A spec's own tokenizer, which may have no more than `encode`, `decode` and `vocab_size`."""

    _PROBE = "The Quick brown fox,\tjumps 1234567 times;\n\n  na\u00efve \u4e2d\u6587 " + bytes(range(32, 127)).decode()
    _one_at_a_time = threading.Lock()

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.vocab_size = tokenizer, tokenizer.vocab_size
        self.bos_id, self.eos_id = getattr(tokenizer, "bos_id", None), getattr(tokenizer, "eos_id", None)

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        with self._one_at_a_time:
            return [self.tokenizer.encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([int(id) for id in ids])

    @cached_property
    def _spellings(self) -> list[str]:
        spellings = [""] * self.vocab_size
        for id in set(range(self.vocab_size)) - {self.bos_id, self.eos_id}:
            with suppress(ValueError, LookupError):  # An id that it never gives.
                spellings[id] = self.decode([id])
        return spellings

    def token_bytes(self) -> np.ndarray:
        if hasattr(self.tokenizer, "token_bytes"):
            return np.asarray(self.tokenizer.token_bytes())
        return np.array([len(text.replace("\ufffd", "?").encode(errors="replace")) for text in self._spellings])

    def _identity(self) -> Any:
        """Return its own `fingerprint`, or else its code, its vocabulary and its ids for one text."""
        if fingerprint := getattr(self.tokenizer, "fingerprint", None):
            return fingerprint
        code, probe = type(self.tokenizer).__qualname__, []
        with suppress(OSError, TypeError):
            code = inspect.getsource(type(self.tokenizer))
        with suppress(ValueError, LookupError):
            probe = self.encode(self._PROBE)
        return code, self._spellings, probe
