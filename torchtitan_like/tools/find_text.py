"""`peek --find`: the steps, files and lines at which a run takes a text."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchtitan_like.config import JobConfig
from torchtitan_like.console import printable
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.listing.file_names import format_by_name
from torchtitan_like.data.loader import Loader
from torchtitan_like.data.opening import Opener
from torchtitan_like.data.ordering.stream import Stream
from torchtitan_like.data.saved_step import origin_in
from torchtitan_like.errors import ConfigError
from torchtitan_like.tools.peek import as_of, open_as_trained


class Match(NamedTuple):
    step: int
    sample: int
    """Its row in the step's batch, counted from 1."""
    source: str
    path: str
    line: int
    whole: bool
    """False if the sample has only a part of the text, which goes on in its document."""


def find_text(config: JobConfig, text: str, steps: range | None, as_trained: bool = False) -> Iterator[Match]:
    """Search some steps, or all of the run's. The text must lie within one document, with the same letter case."""
    data = open_as_trained(config, as_trained)
    if not isinstance(data.loader, Loader):
        raise ConfigError(f"--find needs the default dataloader, and {config.model.name} has its own")
    steps, origin, handed_over = steps or range(1, data.config.training.steps + 1), data.loader.corpus.origin, set()
    while origin:  # Each run before this one has its own order.
        handed_over.add(origin.step + 1)
        origin = origin_in(origin.state)
    firsts = sorted({steps.start, *(step for step in handed_over if step in steps)})
    for first, stop in itertools.pairwise([*firsts, steps.stop]):
        then, own_first = as_of(data, first)
        loader: Any = then.loader
        for step in range(first, stop):
            yield from _in_step(loader.corpus, own_first + step - first, step, text)


def _in_step(corpus: Corpus, own_step: int, step: int, text: str) -> Iterator[Match]:
    for row, index in enumerate(corpus.steps.samples(own_step), 1):
        source, cut, number = corpus.find(index)
        samples: Any = cut
        name, opener = corpus.names[source], corpus.opened[source].opener
        if not opener.is_decodable(samples.stream):
            raise ConfigError(
                f"--find cannot decode the tokens of {name}; set model.tokenizer to the one that made them"
            )
        for start, stop in samples.ranges(number):
            for path, line, whole in _in_range(samples.stream, start, stop, text, opener):
                yield Match(step, row, name, path, line, whole)


def _in_range(stream: Stream, start: int, stop: int, text: str, opener: Opener) -> Iterator[tuple[str, int, bool]]:
    """It decodes each document's part with its surroundings, so a sample's edge may fall anywhere in the text."""
    encoder: Any = opener.recipe.encoder
    margin = len(text.encode(errors="replace")) + 4  # A token has at least one byte, and a character at most four.

    def decode(first: int, last: int) -> str:
        return encoder.decode(stream.read(first, last).tolist()) if first < last else ""

    while start < stop:
        file, first, last = stream.document_at(start)
        end, before = min(stop, last), max(first, start - margin)
        around = decode(before, min(last, end + margin))
        if text in around:
            low, high = len(decode(before, start)), len(decode(before, end))
            path, line = stream.place(start)
            format = opener.recipe.format_of(file.shard.files[file.number])
            counts_lines = format == "text" or (format == "auto" and format_by_name(path) == "text")
            line += decode(first, before).count("\n") if counts_lines else 0
            for at in (match.start() for match in re.finditer(f"(?={re.escape(text)})", around)):
                if low < at + len(text) and at < high:
                    own_line = line + around.count("\n", 0, at) if counts_lines else line
                    yield path, own_line, low <= at and at + len(text) <= high
        start = end


def as_line(match: Match) -> str:
    part = "" if match.whole else ", in part"
    return printable(
        f"step {match.step}, sample {match.sample} from {match.source}{part}: {match.path}:{match.line}", keep=""
    )
