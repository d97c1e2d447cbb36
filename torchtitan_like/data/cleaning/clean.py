"""Taking from a stream what `where`, `dedup` and `data.decontaminate` drop."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchtitan_like.data.ordering.stream import NO_RANGES, Stream, subtract

if TYPE_CHECKING:
    from torchtitan_like.data.cleaning.quotes import ProtectedText
    from torchtitan_like.data.opening import Opener, Split

REPORTED_TOKENS = {"duplicates": 2**33, "quotes": 2**24}
"""A report that no setting has asked for looks only at the start of a large source."""


def cleaned(opener: Opener, stream: Stream, split: Split, checks_fields: bool) -> Split:
    """Return the split without the documents that the config drops.

    Validation loses what `where` and `dedup` drop too, so that it is like the training text.
    """
    source, dropped, remarks = opener.recipe.source, NO_RANGES, list[str]()
    if source.where:
        from torchtitan_like.data.cleaning.where import find_rejected

        dropped, remarks = find_rejected(stream, opener.recipe, opener.name, checks_fields)
    if source.dedup:
        from torchtitan_like.data.cleaning.duplicates import find_duplicates

        copies, first = find_duplicates(stream, dropped)
        dropped = np.concatenate([dropped, copies])
        remarks.append(f"dedup dropped {_share(copies, stream)}{first}")
    training, validation = (subtract(ranges, dropped, stream.tokens) for ranges in split[:2])
    if opener.protected:
        from torchtitan_like.data.cleaning.quotes import find_quotes, require_text

        require_text(opener, stream)
        quoting, first = find_quotes(stream, training, opener.protected)
        training = subtract(training, quoting, stream.tokens)
        remarks.append(f"data.decontaminate dropped {_share(quoting, stream)}{first}")
    return split._replace(training=training, validation=validation, remarks=[f"{opener.name}: {r}" for r in remarks])


def would_drop(opener: Opener, stream: Stream, split: Split, protected: ProtectedText | None) -> list[str]:
    """Say what the settings that are off would drop."""
    remarks = []
    if not opener.recipe.source.dedup and opener.ends_known(stream):
        from torchtitan_like.data.cleaning.duplicates import find_duplicates

        kept, limit = np.concatenate(split[:2]), REPORTED_TOKENS["duplicates"]
        copies, first = find_duplicates(stream, subtract(np.array([[0, stream.tokens]]), kept, stream.tokens), limit)
        if len(copies):
            remarks.append(f"dedup = true would drop {_share(copies, stream, limit)}{first}")
    if protected and not opener.protected and opener.is_decodable(stream):
        from torchtitan_like.data.cleaning.quotes import find_quotes

        quoting, first = find_quotes(stream, split.training, protected, limit := REPORTED_TOKENS["quotes"])
        if len(quoting):
            remarks.append(f"data.decontaminate = true would drop {_share(quoting, stream, limit)}{first}")
    return [f"{opener.name}: {remark}" for remark in remarks]


def _share(documents: np.ndarray, stream: Stream, limit: int | None = None) -> str:
    if limit and limit < stream.tokens:
        return f"{len(documents):,} of the documents in its first {limit:,} tokens"
    return f"{len(documents):,} of {sum(part.documents for part in stream.parts):,} documents"
