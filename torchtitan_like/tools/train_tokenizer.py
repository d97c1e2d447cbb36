"""Training a new byte-level BPE on any source of text."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchtitan_like.config.data import Source
from torchtitan_like.console import notice
from torchtitan_like.data.bpe import train_bpe
from torchtitan_like.data.convert import Recipe, file_pieces
from torchtitan_like.data.files import list_files
from torchtitan_like.data.order import permute
from torchtitan_like.data.sources import NAMED
from torchtitan_like.data.tokenizer import END_OF_TEXT, HuggingFaceTokenizer
from torchtitan_like.data.unpacking import RecordFaults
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
    if (out / "tokenizer.json").exists():
        raise ConfigError(f"{out} already has a tokenizer, which runs may depend on; choose another --out")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--out {out} cannot be made a folder: {error.strerror}") from None
    backend = train_bpe(_texts(sources, max_characters, skip), vocab_size, specials, progress=sys.stderr.isatty())
    tokenizer = HuggingFaceTokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})
    if tokenizer.vocab_size < vocab_size:
        notice(f"the text has merges for only {tokenizer.vocab_size:,} of the {vocab_size:,} tokens")
    tokenizer.save(out)
    return tokenizer


def _texts(sources: Sequence[Source], max_characters: int, skip: bool) -> Iterator[str]:
    """Files come in a fixed shuffled order, so that a limit takes some of everything."""
    sources = [source.model_copy(update={"path": NAMED.get(source.path, source.path)}) for source in sources]
    files = [(source, file) for source in sources for file in list_files(source)]
    Recipe(sources[0], None, None, skip).check_text_field([file for _, file in files])
    characters = 0
    with tempfile.TemporaryDirectory() as scratch:
        for place in range(len(files)):
            source, file = files[permute(place, len(files), key=0)]
            if Recipe(source, None, None).holds_tokens(file):
                raise ConfigError(f"{file.path} holds tokens; a tokenizer is trained on text")
            faults = RecordFaults(file.path, skip, how_to_skip="pass --on-error skip")
            for piece in file_pieces(file, source, faults, Path(scratch, "download"), lambda _: None):
                yield piece.text
                characters += len(piece.text)
                if characters >= max_characters:
                    notice(f"training on the first {characters:,} characters; --max-characters takes more")
                    return
            if faults.count:
                notice(f"skipped {faults.count:,} broken records, such as {faults.examples[0]}")
    if not characters:
        raise ConfigError(f"{', '.join(source.path for source in sources)} holds no text to train on")
