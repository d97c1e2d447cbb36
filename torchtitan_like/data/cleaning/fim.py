"""Fill-in-the-middle: a document is cut at two random characters, and its middle is moved to the end."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.reading.readers import MAX_RECORD_CHARACTERS, Piece, in_pieces
from torchtitan_like.errors import ConfigError
from torchtitan_like.seeding import derive_seed

_SPELLINGS = (
    *(
        tuple(form.format(part) for part in ("prefix", "suffix", "middle"))
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
    ),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek
)


def markers(encoder: Encoder) -> list[int]:
    """Return the ids that come before the prefix, the suffix and the middle, or none if the tokenizer lacks them."""
    known = encoder.added_tokens
    return next(([known[name] for name in names] for names in _SPELLINGS if known.keys() >= set(names)), [])


def check_source(name: str, files: list[DataFile], recipe: Recipe) -> None:
    if recipe.kind != "text" or any(map(recipe.holds_tokens, files)):
        raise ConfigError(f"{name} has a fim_rate, which is for text, and holds chats or token ids; remove it")
    if recipe.source.parse_special_tokens:
        raise ConfigError(f"{name} has a fim_rate, which could cut a special token; turn parse_special_tokens off")
    if not (recipe.encoder and markers(recipe.encoder)):
        raise ConfigError(
            f"{name} has a fim_rate, and the tokenizer has no tokens such as {', '.join(_SPELLINGS[0])}; "
            "set model.tokenizer to one that has, or make one with `tokenizer train --special-token`"
        )


def rearranged(pieces: Iterable[Piece], rate: float, encoder: Encoder, path: str) -> Iterator[Piece]:
    """Rearrange a share `rate` of the documents.

    A document's own text decides whether and where it is cut, so the result depends on nothing else.
    """
    held: list[Piece] = []
    for piece in pieces:
        if held or (piece.first and derive_seed(zlib.crc32(piece.text.encode()), "fim") < rate * 2**63):
            held.append(piece)
        else:
            yield piece
        if sum(len(each.text) for each in held) > MAX_RECORD_CHARACTERS:
            raise ConfigError(f"fim_rate takes documents of up to {MAX_RECORD_CHARACTERS:,} characters; split {path}")
        if held and piece.last:
            yield from _middle_last("".join(each.text for each in held), held[0].line, markers(encoder))
            held = []


def _middle_last(text: str, line: int, marker_ids: list[int]) -> Iterator[Piece]:
    seed = zlib.crc32(text.encode())
    start, stop = sorted(derive_seed(seed, "fim", end) % (len(text) + 1) for end in range(2))
    pieces = []
    for marker, part in zip(marker_ids, (text[:start], text[stop:], text[start:stop]), strict=True):
        first, *others = list(in_pieces(part, line)) or [Piece("", line, True, True)]
        pieces += [first._replace(marker=marker), *others]
    for number, piece in enumerate(pieces):
        yield piece._replace(first=number == 0, last=number == len(pieces) - 1, text_hash=seed)


def restored(tokens: np.ndarray, encoder: Encoder) -> np.ndarray:
    """Return a document's tokens in the order of its text, without the markers."""
    places = [np.flatnonzero(tokens == marker) for marker in markers(encoder)]
    if [len(each) for each in places] != [1, 1, 1]:
        return tokens
    prefix, suffix, middle = (int(each[0]) for each in places)
    return np.concatenate([tokens[prefix + 1 : suffix], tokens[middle + 1 :], tokens[suffix + 1 : middle]])
