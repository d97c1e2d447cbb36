"""How the files of a source become tokens, and what kind of records they hold."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING

from torchtitan_like.config.data import Source
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.data.listing.file_names import (
    TOKEN_ENDINGS,
    extension,
    format_by_name,
    is_remote,
    plain_name,
)
from torchtitan_like.data.listing.files import STDLIB, DataFile
from torchtitan_like.data.reading.unpacking import RECORDS, RecordFaults, unpacked
from torchtitan_like.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan_like.data.encoding.chat import ChatEncoder
    from torchtitan_like.data.reading.readers import Reader
    from torchtitan_like.data.reading.token_files import TokenLayout

TEXT_FIELD = Source.model_fields["text_field"].default
READER_VERSION = 3


@dataclass
class Recipe:
    """All settings that decide which tokens a source's file gives."""

    source: Source
    encoder: Encoder | None
    vocab_size: int | None
    """The model's vocabulary size."""
    skip_errors: bool = False
    today: date | None = None
    """The date that chat templates print."""
    pairs: bool = False
    """Whether each record is a chosen and a rejected example."""
    found: str | None = None
    """What the first record shows: `chat` or `ids`."""
    is_wikitext: bool = False
    with_images: bool = False
    """Whether `data.images` reads the records."""

    @property
    def kind(self) -> str:
        """`chat`, `ids` or `text`, for the files that hold no ready-made tokens."""
        if self.pairs:
            return "chat"
        if self.source.format in ("chat", "ids"):
            return self.source.format
        if self.source.fields:
            return "ids" if self.source.fields.keys() & {"input_ids", "labels"} else "chat"
        return self.found or "text"

    @property
    def refuses_images(self) -> bool:
        """Whether images in a record stop the run, since the model reads none and the source does not waive them."""
        return self.source.image_field is None and not (self.encoder and self.encoder.images)

    @property
    def names(self) -> dict[str, str]:
        """What the source calls the usual fields of an example."""
        chosen = {"input_ids" if self.kind == "ids" else "messages": self.source.text_field}
        return {
            **(chosen if self.source.text_field != TEXT_FIELD else {}),
            **{str(k): v for k, v in (self.source.fields or {}).items()},
        }

    @property
    def eos_id(self) -> int | None:
        """What ends a document in ready-made tokens."""
        return self.encoder.eos_id if self.source.eos_id is None and self.encoder else self.source.eos_id

    @property
    def bos_id(self) -> int | None:
        """What may start a document in ready-made tokens that have no EOS."""
        if self.encoder is None or self.encoder.bos_id == self.encoder.eos_id:
            return None
        return self.encoder.bos_id if self.source.eos_id in (None, self.encoder.bos_id) else None

    @property
    def id_limit(self) -> int:
        """What the stored type of a record's ids can hold."""
        return 2**16 if 0 < (self.vocab_size or 0) <= 2**16 else 2**32

    @cached_property
    def chat(self) -> "ChatEncoder":
        from torchtitan_like.data.encoding.chat import ChatEncoder

        parses, may_drop = bool(self.source.parse_special_tokens), self.source.may_drop or ()
        if self.pairs:
            from torchtitan_like.data.encoding.pairs import PairEncoder

            return PairEncoder(self.encoder, self.names, parses, may_drop, self.today)
        return ChatEncoder(self.encoder, self.names, parses, may_drop, self.today)

    def holds_tokens(self, file: DataFile) -> bool:
        if self.source.format != "auto":
            return self.source.format in ("uint16", "uint32")
        return plain_name(file.path).lower().endswith(TOKEN_ENDINGS)

    def format_of(self, file: DataFile) -> str:
        """Return the format to read a file in, where `auto` leaves the choice to the reader."""
        if self.source.format not in ("auto", "chat", "ids"):
            return self.source.format
        if self.is_wikitext:
            return "wikitext"
        is_code = self.source.path == STDLIB or self._is_code(file)
        return "text" if self.kind == "text" and is_code else "auto"

    def _is_code(self, file: DataFile) -> bool:
        """Among source code, a `package.json` or a table is a file like the others."""
        if not self.source.extensions or all(format_by_name(f"a.{each}") for each in self.source.extensions):
            return False
        is_beside_code = extension(file.path) in (".json", ".csv", ".tsv") and self.source.text_field == TEXT_FIELD
        return is_beside_code or not format_by_name(file.path)

    def reader(self, file: DataFile, faults: RecordFaults) -> "Reader":
        from torchtitan_like.data.reading.readers import Reader

        return Reader(faults, self.format_of(file))

    def token_layout(self, file: DataFile, path: str, index: str | None) -> "TokenLayout":
        """`path` and `index` are where the token file and its index are on this machine."""
        from torchtitan_like.data.reading.token_files import read_layout

        return read_layout(path, index, self.source.format, self.vocab_size, file.path)

    def look_at(self, file: DataFile) -> list[str]:
        """Learn the kind from a local file's first record. Return the fields that show another kind than is read."""
        if self.kind != "text" or is_remote(file.path) or not self.has_fields(file):
            return []
        from torchtitan_like.data.preparing.first_record import first_records, kind_shown

        self.found, self.is_wikitext, unread = kind_shown(first_records(self, file), self.source)
        return unread

    def has_fields(self, file: DataFile) -> bool:
        format = self.format_of(file)
        if format == "wikitext":
            return True
        if format == "auto" and self.source.format == "auto":
            format = format_by_name(file.path) or format
            if format == "auto" and not is_remote(file.path):
                faults = RecordFaults(file.path, self.skip_errors)  # Preparing explains a file that does not open.
                format_of = self.reader(file, faults).format_of
                with suppress(OSError), open(file.path, "rb") as opened, unpacked(opened, faults, format_of) as content:
                    format = content[0]
        return format in ("auto", *RECORDS)

    def identity(self, file: DataFile) -> tuple[object, ...]:
        """Return all that decides what a file's shard holds, besides the file. Stored caches are found by it."""
        format, is_wide = str(self.source.format), (self.vocab_size or 0) > 2**16
        if self.holds_tokens(file):
            may_use_bos = not file.idx and (is_wide or self.bos_id is not None)
            return (format, self.eos_id, is_wide, self.bos_id) if may_use_bos else (format, self.eos_id, is_wide)
        if self.kind == "ids":
            return "ids", self.format_of(file), self.names, self.id_limit, self.encoder and self.encoder.stop_ids
        if self.encoder is None:
            raise ConfigError(f"{file.path} is text, but this spec has no tokenizer; give ready-made token files")
        if self.with_images:
            from torchtitan_like.data.images.prepare import identity

            return identity(self, file)
        waived = ["without images"] if self.source.image_field == "" else []  # Such a shard has not been checked.
        if self.kind == "chat":
            return "chat", self.chat.identity, *([] if format in ("auto", "chat") else [format]), *waived
        if self.source.path != STDLIB:
            format = "csv" if format_by_name(file.path) == "csv" and self.format_of(file) == "auto" else format
            format = "code" if self._is_code(file) and format == "auto" else format
        parses = ["parsed"] if self.source.parse_special_tokens else []
        fim = ["fim_rate", self.source.fim_rate] if self.source.fim_rate else []
        options = *parses, *self.reader_key(file, format), *fim, *waived
        return format, self.source.text_field, self.encoder.fingerprint, *options

    def reader_key(self, file: DataFile, format: str) -> tuple[object, ...]:
        """Return the version of a file's reader for the cache's key, if it has one."""
        endings = (".wet", ".warc", ".tar", ".tgz")
        is_archive = extension(file.path) in endings or plain_name(file.path).lower().endswith((".xz", ".bz2"))
        return (READER_VERSION, self.is_wikitext) if format == "csv" or self.is_wikitext or is_archive else ()
