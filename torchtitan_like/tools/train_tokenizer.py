"""Training a new byte-level BPE on any source of text."""

import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.console import notice
from torchtitan_like.data.encoding.bpe import train_bpe
from torchtitan_like.data.encoding.tokenizer import END_OF_TEXT, HuggingFaceTokenizer
from torchtitan_like.data.listing.files import DataFile, list_files
from torchtitan_like.data.ordering.order import permute
from torchtitan_like.data.ordering.plan import weight_phases
from torchtitan_like.data.preparing.convert import file_pieces
from torchtitan_like.data.preparing.examples import file_records
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.reading.forms import Segments, normal_form
from torchtitan_like.data.reading.unpacking import RecordFaults, is_valid
from torchtitan_like.data.source_checks import check_text_field
from torchtitan_like.data.sources import NAMED, training_sources
from torchtitan_like.errors import ConfigError

MAX_VOCABULARY = 2**22


def train_tokenizer(
    sources: Sequence[Source], out: Path, vocab_size: int, specials: Sequence[str], max_characters: int, skip: bool
) -> HuggingFaceTokenizer:
    """Train on up to `max_characters` of the sources' text, and save to the folder `out`."""
    specials = list(dict.fromkeys([END_OF_TEXT, *specials]))
    if any(len(token) < 2 for token in specials):
        raise ConfigError("--special-token needs a spelling of two or more characters, such as <|user|>")
    if not 256 + len(specials) <= vocab_size <= MAX_VOCABULARY:
        least = f"{256 + len(specials)} (the bytes and the special tokens)"
        raise ConfigError(f"--vocab-size {vocab_size} must be between {least} and {MAX_VOCABULARY:,}")
    if (out / "tokenizer.json").exists() or (out / "tokenizer_config.json").exists():
        raise ConfigError(f"{out} already has a tokenizer, which runs may depend on; choose another --out")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--out {out} cannot be made a folder: {error.strerror}") from None
    backend = train_bpe(_texts(sources, max_characters, skip), vocab_size, specials, progress=sys.stderr.isatty())
    tokenizer = HuggingFaceTokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})
    if tokenizer.vocab_size < vocab_size:
        notice(f"the text has merges for only {tokenizer.vocab_size:,} of the {vocab_size:,} tokens")
    try:
        tokenizer.save(out)
    except OSError as error:
        for name in ("tokenizer.json", "tokenizer_config.json"):  # Half a file would block the next try.
            (out / name).unlink(missing_ok=True)
        raise ConfigError(f"cannot write to --out {out}: {error.strerror}; make room, or choose another") from None
    return tokenizer


def text_sources(config: JobConfig) -> list[Source]:
    """Those that a run of the config trains on, each with the largest weight that it ever has."""
    shares = [[weight / sum(phase) for weight in phase] for _, phase in weight_phases(config)]
    return [
        source if source.weight is None else source.model_copy(update={"weight": weight})
        for source, weight in zip(training_sources(config).values(), map(max, zip(*shares, strict=True)), strict=True)
        if weight
    ]


def _texts(sources: Sequence[Source], max_characters: int, skip: bool) -> Iterator[str]:
    """Sources with weights divide the limit by them. Others share it."""
    total, characters = sum(source.weight or 0 for source in sources), 0
    groups = [([each], max_characters * (each.weight or 0) / total) for each in sources] if total else []
    for group, limit in groups or [(list(sources), max_characters)]:
        taken = 0
        with closing(_shuffled_texts(group, skip)) as texts:
            for text in texts:
                yield text
                if (taken := taken + len(text)) >= limit:
                    of = f" of {group[0].path}" if total else ""
                    notice(f"training on the first {taken:,} characters{of}; --max-characters takes more")
                    break
        characters += taken
    if not characters:
        raise ConfigError(f"{', '.join(source.path for source in sources)} holds no text to train on")


def _shuffled_texts(sources: Sequence[Source], skip: bool) -> Generator[str, None, None]:
    """Files come in a fixed shuffled order, so that a limit takes some of everything."""
    files: list[tuple[Recipe, DataFile]] = []
    listed: dict[str, tuple[Recipe, list[DataFile]]] = {}  # By text_field, which need suit only some of its paths.
    for source in sources:
        recipe = Recipe(source.model_copy(update={"path": NAMED.get(source.path, source.path)}), None, None, skip)
        own = list_files(recipe.source)
        recipe.look_at(own[0])
        listed.setdefault(source.text_field, (recipe, []))[1].extend(own)
        files += [(recipe, file) for file in own if recipe.kind != "ids" and not recipe.holds_tokens(file)]
        if recipe.kind == "ids" or any(map(recipe.holds_tokens, own)):
            notice(f"{source.path} holds tokens, which are left out: a tokenizer is trained on text")
    for recipe, own in listed.values():
        check_text_field(recipe, own)
    with tempfile.TemporaryDirectory() as scratch:
        for place in range(len(files)):
            recipe, file = files[permute(place, len(files), key=0)]
            faults = RecordFaults(file.path, skip, how_to_skip="pass --on-error skip")
            yield from _file_texts(file, recipe, faults, Path(scratch, "download"))
            if faults.count:
                notice(f"skipped {faults.count:,} broken records, such as {faults.examples[0]}")


def _file_texts(file: DataFile, recipe: Recipe, faults: RecordFaults, scratch: Path) -> Iterator[str]:
    if recipe.kind == "text":
        yield from (piece.text for piece in file_pieces(file, recipe, faults, scratch, lambda _: None))
        return
    for line, record in file_records(file, recipe, faults, scratch, lambda _: None):
        try:
            form = normal_form(record, recipe.names)
        except ValueError as error:
            faults.add(line, str(error))
            continue
        if isinstance(form, Segments):
            texts = [text for text, _ in form.texts]
        else:
            texts = [message.get(key, "") for message in form.messages for key in ("reasoning_content", "content")]
        yield from filter(is_valid, filter(None, texts))
