"""How the releases read a file."""

from functools import cached_property
from typing import IO, Any, ClassVar

from torchtitan_like.data.encoding.chat import ChatEncoder
from torchtitan_like.data.listing.file_names import extension, format_by_name, is_remote
from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.migration.chats import FirstChats, SecondChats
from torchtitan_like.data.preparing.first_record import first_records
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.reading import readers
from torchtitan_like.data.reading.csv_files import csv_rows
from torchtitan_like.data.reading.readers import Reader, Records
from torchtitan_like.data.reading.records import find_field
from torchtitan_like.data.reading.tables import table_rows
from torchtitan_like.data.reading.token_files import TokenLayout
from torchtitan_like.data.reading.unpacking import TABLES, RecordFaults, guess_format


class _SecondReader(Reader):
    """2f84b1c recognised no container and no WikiText, and read CSV strictly."""

    def format_of(self, head: bytes) -> str:
        return guess_format(head, self.faults.path) if self.format in ("auto", "wikitext") else self.format

    def records_in(self, content: IO[Any], format: str, only: str | None = None) -> Records:
        if format == "csv":
            return csv_rows(content, self.faults, readers.MAX_RECORD_CHARACTERS, tolerant=False)
        return super().records_in(content, format, only)

    @property
    def refuses_wikitext(self) -> bool:
        return False


class _FirstReader(_SecondReader):
    """0.1.0 also left a table's JSON columns as text."""

    def records_in(self, content: IO[Any], format: str, only: str | None = None) -> Records:
        if format in TABLES:
            return table_rows(content, format, only, self.faults, parse_json=False)
        return super().records_in(content, format, only)


class SecondRecipe(Recipe):
    reader_class: ClassVar[type[Reader]] = _SecondReader
    chat_class: ClassVar[type[ChatEncoder]] = SecondChats

    @property
    def refuses_images(self) -> bool:
        return False

    @cached_property
    def chat(self) -> ChatEncoder:
        if self.pairs:  # Only a branch of such a run can have them.
            return super().chat
        parses = bool(self.source.parse_special_tokens)
        return self.chat_class(self.encoder, self.names, parses, self.source.may_drop or (), self.today)

    def reader(self, file: DataFile, faults: RecordFaults) -> Reader:
        return self.reader_class(faults, self.format_of(file))

    def reader_key(self, file: DataFile, format: str) -> tuple[object, ...]:
        return ()

    def look_at(self, file: DataFile) -> list[str]:
        unread = super().look_at(file)
        self.is_wikitext = False
        return unread


class FirstRecipe(SecondRecipe):
    """0.1.0 took CSV and datatrove's files for text, and knew no BOS in ready-made tokens and no records of ids."""

    reader_class, chat_class = _FirstReader, FirstChats

    @property
    def bos_id(self) -> None:
        return None

    def token_layout(self, file: DataFile, path: str, index: str | None) -> TokenLayout:
        return super().token_layout(file, path, index)._replace(bos_id=None)

    def holds_tokens(self, file: DataFile) -> bool:
        return super().holds_tokens(file) and not (self.source.format == "auto" and extension(file.path) == ".ds")

    def format_of(self, file: DataFile) -> str:
        format, was_text = super().format_of(file), extension(file.path) in (".csv", ".tsv", ".ds")
        return "text" if format == "auto" and self.kind == "text" and was_text else format

    def identity(self, file: DataFile) -> tuple[object, ...]:
        return super().identity(file)[:3] if self.holds_tokens(file) else super().identity(file)

    def look_at(self, file: DataFile) -> list[str]:
        may_be_chat = self.kind == "text" and self.source.format == "auto" and format_by_name(file.path)
        if may_be_chat and not is_remote(file.path) and self.has_fields(file):
            record = next(iter(first_records(self, file)), {})
            has_chat = any(find_field(key, record) for key in ("messages", "completion"))
            self.found = "chat" if has_chat and not find_field(self.source.text_field, record) else None
        return []
