"""What the start of a run says about a source: broken records, and findings that would surprise its owner."""

from collections.abc import Iterable

from torchtitan_like.data.listing.file_names import format_by_name
from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.opening import Opener, Split
from torchtitan_like.data.ordering.stream import Stream
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import Part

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


def remarks_on(opener: Opener, stream: Stream, split: Split, samples: int) -> list[str]:
    name, recipe = opener.name, opener.recipe
    remarks = skip_remarks(name, stream) + split.remarks
    if opener.has_answers(stream):
        from torchtitan_like.data.ordering.examples import example_remark

        remarks.append(example_remark(opener, stream, split, samples))
    elif recipe.with_images:
        from torchtitan_like.data.images.samples import report_documents

        remarks.append(report_documents(name, stream, split, samples, opener.config))
    elif single := opener.undivided(stream):
        remarks.append(_undivided(opener, stream, single))
    remarks += report(name, stream.parts)
    if opener.unread:
        remarks.append(_unread(name, opener.files[0], recipe, opener.unread))
    return remarks


def report(name: str, parts: Iterable[Part]) -> list[str]:
    """Sum up the findings that preparing has noted."""
    counts: dict[str, int] = {}
    firsts: dict[str, tuple[str, int, str]] = {}
    for part in parts:
        for kind, (count, line, detail) in part.findings.items():
            counts[kind] = counts.get(kind, 0) + count
            firsts.setdefault(kind, (part.path, line, detail))
    lines = []
    for kind, (path, line, detail) in firsts.items():
        documents = f"{counts[kind]:,} document{'s' if counts[kind] > 1 else ''}"
        what, fix = (text.format(count=documents, detail=detail) for text in KINDS[kind.partition(":")[0]])
        lines.append(f"{name}: {what}, the first at {path}, line {line}; {fix}")
    return lines


def skip_remarks(name: str, stream: Stream) -> list[str]:
    if not (skipped := sum(part.skipped for part in stream.parts)):
        return []
    examples = [example for part in stream.parts for example in part.examples][:5]
    return ["\n  ".join([f"{name}: skipped {skipped:,} broken record{'s' if skipped > 1 else ''}", *examples])]


def _undivided(opener: Opener, stream: Stream, single: list[Part]) -> str:
    recipe, first = opener.recipe, single[0]
    if recipe.holds_tokens(opener.files[0]) and not stream.indexed:
        fix = f"no id {recipe.eos_id} divides its files, so set the source's eos_id to the one that ends a document"
    elif recipe.kind == "text" and format_by_name(first.path) in ("text", None):
        table = "validation" if opener.separate else "data"
        fix = f'in [[{table}.sources]], format = "lines" makes each line one, '
        fix += 'and format = "text" says that this is meant'
    else:
        fix = "each record is one"
    files = f"{len(single):,} of its files {'is' if len(single) == 1 else 'are'}"
    return f"{opener.name}: {files} one document, the first {first.path} ({first.tokens:,} tokens); {fix}"


def _unread(name: str, file: DataFile, recipe: Recipe, unread: list[str]) -> str:
    read, other = "the chat" if recipe.kind == "chat" else "'text'", "ids" if unread == ["input_ids"] else "chat"
    fix = f'format = "{other}" in [[data.sources]] reads that instead'
    return f"{name}: {read} is read, and not {', '.join(map(repr, unread))} beside it in {file.path}; {fix}"
