"""How the files of a source become tokens, and what kind of records they hold."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING

from torchtitan_like.checkpoint.record import RULES
from torchtitan_like.config.data import Source
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.data.listing.file_names import (
    TOKEN_ENDINGS,
    extension,
    format_by_name,
    is_newly_read,
    is_remote,
    plain_name,
)
from torchtitan_like.data.listing.files import STDLIB, DataFile
from torchtitan_like.data.reading.corpora import WIKITEXT_TITLE
from torchtitan_like.data.reading.readers import first_records
from torchtitan_like.data.reading.records import Record, find_field, is_turn, parsed, unfolded, value_of
from torchtitan_like.data.reading.unpacking import RECORDS, RecordFaults, unpacked
from torchtitan_like.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan_like.data.encoding.chat import ChatEncoder

TEXT_FIELD = Source.model_fields["text_field"].default


@dataclass
class Recipe:
    source: Source
    encoder: Encoder | None
    vocab_size: int | None
    """The model's."""
    skip_errors: bool = False
    rules: int = RULES
    """1 and 2 are the ways of earlier releases, by which their runs resume with the same batches."""
    today: date | None = None
    """For chat templates that print it."""
    pairs: bool = False
    """Whether each record is a chosen and a rejected example."""
    found: str | None = None
    """What the first record shows: `chat` or `ids`."""
    is_wikitext: bool = False
    with_images: bool = False
    """Whether `data.images` reads the records."""

    @property
    def by_first_rules(self) -> bool:
        return self.rules == 1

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
        if self.by_first_rules or self.encoder is None or self.encoder.bos_id == self.encoder.eos_id:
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

            return PairEncoder(self.encoder, self.names, parses, self.rules, may_drop, self.today)
        return ChatEncoder(self.encoder, self.names, parses, self.rules, may_drop, self.today)

    def holds_tokens(self, file: DataFile) -> bool:
        if self.source.format != "auto":
            return self.source.format in ("uint16", "uint32")
        if self.by_first_rules and extension(file.path) == ".ds":
            return False
        return plain_name(file.path).lower().endswith(TOKEN_ENDINGS)

    def format_of(self, file: DataFile) -> str:
        """For the readers, to whom `auto` leaves the choice."""
        if self.source.format not in ("auto", "chat", "ids"):
            return self.source.format
        if self.is_wikitext:
            return "wikitext"
        is_code = self.source.path == STDLIB or self._is_code(file)
        was_text = self.by_first_rules and extension(file.path) in (".csv", ".tsv", ".ds")
        return "text" if self.kind == "text" and (is_code or was_text) else "auto"

    def _is_code(self, file: DataFile) -> bool:
        """Among source code, a `package.json` or a table is a file like the others."""
        if not self.source.extensions or all(format_by_name(f"a.{each}") for each in self.source.extensions):
            return False
        is_beside_code = extension(file.path) in (".json", ".csv", ".tsv") and self.source.text_field == TEXT_FIELD
        return is_beside_code or not format_by_name(file.path)

    def look_at(self, file: DataFile) -> list[str]:
        """Learn the kind from a local file's first record. Returns the fields that show another kind than is read."""
        records: list[Record] = []
        if self.kind == "text" and not is_remote(file.path) and self._has_fields(file):
            with suppress(OSError, ConfigError), open(file.path, "rb") as opened:  # Preparing explains a fault.
                faults = RecordFaults(file.path, self.skip_errors)
                records.extend(first_records(opened, self.format_of(file), faults, self.rules))
        field, record = self.source.text_field, records[0] if records else {}
        start = "".join(text for each in records if isinstance(text := value_of(each, field), str))
        self.is_wikitext = self.rules > 2 and self.source.format == "auto" and bool(WIKITEXT_TITLE.fullmatch(start))
        if self.by_first_rules:
            is_chat = not find_field(field, record) and any(find_field(k, record) for k in ("messages", "completion"))
            self.found = "chat" if is_chat and self.source.format == "auto" and format_by_name(file.path) else None
            return []
        if not record:
            return []
        from torchtitan_like.data.reading.forms import example_fields

        chats, ids = example_fields(record), ["input_ids"] * (value_of(record, "input_ids") is not None)
        value = value_of(next(iter(unfolded(record, field)), {}), field)
        if field != TEXT_FIELD and isinstance(listed := parsed(value), list) and listed:
            self.found = "chat" if is_turn(listed[0]) else "ids" if isinstance(listed[0], int) else None
        elif field == TEXT_FIELD and value is None:
            self.found = "chat" if chats else "ids" if ids else None
            return ids if chats else []
        return chats + ids if field == TEXT_FIELD and self.source.format == "auto" else []

    def check_text_field(self, files: list[DataFile]) -> None:
        if self.source.where and not all(self._has_fields(f) and self.format_of(f) != "wikitext" for f in files):
            raise ConfigError(f"where is for JSON, CSV or tables, and {self.source.path} has other files; remove it")
        for key, is_set in (("text_field", self.source.text_field != TEXT_FIELD), ("fields", self.source.fields)):
            if is_set and not any(map(self._has_fields, files)):
                raise ConfigError(
                    f"{key} = {getattr(self.source, key)!r} is for JSON, CSV or a table, and {self.source.path} holds "
                    'plain text or tokens; remove it, or set the source\'s format, such as "jsonl"'
                )

    def _has_fields(self, file: DataFile) -> bool:
        format = self.format_of(file)
        if format == "wikitext":
            return True
        if format == "auto" and self.source.format == "auto":
            format = format_by_name(file.path) or format
            if format == "auto" and not is_remote(file.path):
                faults = RecordFaults(file.path, self.skip_errors)  # Preparing explains a file that does not open.
                with (
                    suppress(OSError),
                    open(file.path, "rb") as opened,
                    unpacked(opened, format, faults, self.rules) as (found, _),
                ):
                    format = found
        return format in ("auto", *RECORDS)

    def identity(self, file: DataFile) -> tuple[object, ...]:
        """Everything besides the file that decides what its shard holds. Equal readings have equal identities."""
        format, is_wide = str(self.source.format), (self.vocab_size or 0) > 2**16
        if self.holds_tokens(file):
            may_start = not (self.by_first_rules or file.idx) and (is_wide or self.bos_id is not None)
            return format, self.eos_id, is_wide, *[self.bos_id] * may_start
        if self.kind == "ids":
            return "ids", self.format_of(file), self.names, self.id_limit, self.encoder and self.encoder.stop_ids
        if self.encoder is None:
            raise ConfigError(f"{file.path} is text, but this spec has no tokenizer; give ready-made token files")
        if self.with_images:
            from torchtitan_like.data.images.prepare import identity

            return identity(self, file)
        if self.kind == "chat":
            return "chat", self.chat.identity, *[format] * (format not in ("auto", "chat"))
        if self.source.path != STDLIB:
            format = "csv" if format_by_name(file.path) == "csv" and self.format_of(file) == "auto" else format
            format = "code" if self._is_code(file) and format == "auto" else format
        parses = ["parsed"] * bool(self.source.parse_special_tokens)
        reads_anew = (
            format == "csv" or self.is_wikitext or extension(file.path) in (".wet", ".warc") or is_newly_read(file.path)
        )
        rules = [self.rules, self.is_wikitext] if self.rules > 2 and reads_anew else []
        fim = ["fim", self.source.fim_rate] if self.source.fim_rate else []
        return format, self.source.text_field, self.encoder.fingerprint, *parses, *rules, *fim
