"""Tokenizers that tiktoken runs: its own by name, and Llama 3's file of ranks."""

import base64
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tiktoken
import tiktoken.registry

from torchtitan_like.data.encoding.bpe import LLAMA3_PATTERN
from torchtitan_like.data.encoding.tokenizer import END_OF_TEXT, Ids, RankedTokenizer
from torchtitan_like.errors import ConfigError, did_you_mean

_LLAMA3_SPECIALS = [
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1", "finetune_right_pad_id"),
    *("reserved_special_token_2", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"),
    *(f"reserved_special_token_{number}" for number in range(3, 248)),
]


class TiktokenTokenizer(RankedTokenizer):
    @cached_property
    def backend(self) -> tiktoken.Encoding:
        # Without a special token to look for, its search would stop at every character. None is ever allowed.
        specials = {END_OF_TEXT: self.vocab_size}
        return tiktoken.Encoding("", pat_str=self.pattern or "", mergeable_ranks=self.ranks, special_tokens=specials)

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        return [self.backend.encode_to_numpy(text, disallowed_special=()) for text in texts]


def from_rank_file(path: Path, data: str) -> TiktokenTokenizer:
    # Not tiktoken's own reader, which caches a file by its path and so would miss an edit.
    ranks = {}
    for number, line in enumerate(data.split("\n"), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise ConfigError(
                f"{path}, line {number}: not a base64 token and its rank, as in Llama 3's tokenizer.model; "
                "for a SentencePiece model, give its folder or its tokenizer.json"
            ) from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ConfigError(f"{path} is incomplete: a rank file has all 256 bytes, and each rank from 0 once")
    specials = {f"<|{name}|>": len(ranks) + place for place, name in enumerate(_LLAMA3_SPECIALS)}
    return TiktokenTokenizer(ranks, specials, LLAMA3_PATTERN, "<|begin_of_text|>", "<|end_of_text|>")


def named_tiktoken(name: str) -> TiktokenTokenizer:
    known = tiktoken.list_encoding_names()
    if name not in known:
        raise ConfigError(f"tiktoken has no encoding {name!r} ({', '.join(known)}){did_you_mean(name, known)}")
    try:
        # An `Encoding` keeps its ranks and pattern private; its constructor's arguments are tiktoken's plugin format.
        parts = (tiktoken.registry.ENCODING_CONSTRUCTORS or {})[name]()
    except (OSError, ValueError) as error:
        raise ConfigError(f"tiktoken could not download {name} ({error}); offline, set TIKTOKEN_CACHE_DIR") from None
    specials = {END_OF_TEXT: len(parts["mergeable_ranks"]) + len(parts["special_tokens"]), **parts["special_tokens"]}
    return TiktokenTokenizer(parts["mergeable_ranks"], specials, parts["pat_str"], END_OF_TEXT, END_OF_TEXT)
