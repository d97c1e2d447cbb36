"""Findings are no faults, but would surprise the data's owner. Preparing notes them, and each start reports them."""

import re
from collections.abc import Iterable, Iterator

from torchtitan_like.data.encoding.tokenizer import Encoder, any_of
from torchtitan_like.data.preparing.store import Part
from torchtitan_like.data.reading.readers import Piece
from torchtitan_like.data.reading.unpacking import RecordFaults

KINDS = {
    "spelling": (
        "{count} with a special token's spelling ({detail}) that is read as text",
        "data.parse_special_tokens = true reads it as the token",
    ),
    "records": ("{count} read as plain text, though starting like JSON", 'format = "jsonl" reads records'),
    "lines": (
        "{count} among rows that look like the lines of a text, though each is taken for a document",
        'format = "wikitext" joins such rows',
    ),
    "lost answer": (
        "left out {count} because the chat template drops {detail}",
        "set data.chat_template to one that writes it",
    ),
    "dropped": ("{count} of which the chat template drops {detail}", "data.chat_template chooses another"),
    "unread": (
        "{count} whose field {detail!r} is not read beside the others",
        "the source's `fields` chooses, and `may_drop` accepts it",
    ),
    "empty": ("{count} with an empty answer, which is not trained", "fill it in, or remove that turn"),
    "no stop": (
        "{count} whose last answer ends with no stop token, so the model will not learn to stop there",
        "{detail}",
    ),
}
"""What is said of the documents of each kind, and the way out. A kind may go on after a colon, to be counted apart."""


def report(name: str, parts: Iterable[Part]) -> list[str]:
    counts: dict[str, int] = {}
    firsts: dict[str, tuple[str, int, str]] = {}
    for part in parts:
        for kind, (count, line, detail) in part.findings.items():
            counts[kind] = counts.get(kind, 0) + count
            firsts.setdefault(kind, (part.path, line, detail))
    lines = []
    for kind, (path, line, detail) in firsts.items():
        documents = f"{counts[kind]:,} document{'s' * (counts[kind] > 1)}"
        what, fix = (text.format(count=documents, detail=detail) for text in KINDS[kind.partition(":")[0]])
        lines.append(f"{name}: {what}, the first at {path}, line {line}; {fix}")
    return lines


def inspected(pieces: Iterable[Piece], encoder: Encoder, faults: RecordFaults) -> Iterator[Piece]:
    """Pass the pieces on, noting those that hold the spelling of a special token, or look like records."""
    specials, noted = any_of(encoder.special_tokens), False
    starts = {spelling[0] for spelling in encoder.special_tokens}  # Far quicker to look for.
    for piece in pieces:
        if piece.first:
            noted = False
            if piece.is_plain and re.match(r'\s*(\[\s*)?\{\s*"', piece.text):
                faults.note("records", piece.line)
        if not noted and any(start in piece.text for start in starts) and (found := specials.search(piece.text)):
            lines = piece.text.count("\n", 0, found.start()) if piece.is_plain else 0
            noted = True
            faults.note("spelling", piece.line + lines, found[0])
        yield piece
