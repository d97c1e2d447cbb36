"""WebDataset's tar files, in which neighbouring members such as `07.txt` and `07.json` are one record."""

import itertools
import json
import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Self

from torchtitan_like.data.listing.file_names import COMPRESSED, IMAGE_ENDINGS, extension, format_by_name
from torchtitan_like.data.listing.layouts import is_hidden
from torchtitan_like.data.reading.records import Record
from torchtitan_like.data.reading.unpacking import ARCHIVE_ERRORS, RecordFaults, broken_archive
from torchtitan_like.errors import ConfigError

_READ = (".txt", ".text", ".json")


class Binary(NamedTuple):
    name: str
    offset: int
    """Where the content starts in the unpacked archive."""
    content: bytes


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile takes a header that is cut short or damaged for the end of the archive."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def tar_records(
    file: IO[bytes], faults: RecordFaults, limit: int, binary: tuple[str, ...] = ()
) -> Iterator[tuple[int, Record]]:
    """Each member is a field under its extension. The `.txt` is also `text`, and the `.json` adds its own fields.

    Members with the `binary` extensions come as `Binary`, and those of other kinds are passed over.
    """
    number = 0
    try:
        for _, members in itertools.groupby(_members(file, faults, limit, binary), lambda member: member[0]):
            contents = {field: content for _, field, content in members}
            if all(isinstance(content, Binary) for content in contents.values()):  # No reader of text counts it.
                faults.add(number + 1, f"{next(iter(contents.values())).name} has no .txt or .json beside it", "record")
                continue
            number += 1
            try:
                record = {field: _parsed(field, content) for field, content in contents.items()}
            except (ValueError, RecursionError) as error:
                faults.add(number, f"a member is not valid UTF-8 text or JSON ({error})", "record")
                continue
            inner = record["json"] if isinstance(record.get("json"), dict) else {}
            yield number, inner | record | ({"text": record["txt"]} if "txt" in record else {})
    except (tarfile.TarError, *ARCHIVE_ERRORS) as error:
        faults.add(number + 1, broken_archive(error), "record")


def _members(
    file: IO[bytes], faults: RecordFaults, limit: int, binary: tuple[str, ...]
) -> Iterator[tuple[str, str, Any]]:
    """Give the record's name, the field and the content of each member that is wanted."""
    path, with_text, with_image = faults.path, None, None  # The latest records that had each.
    with tarfile.open(fileobj=file, mode="r|", tarinfo=_Member) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            folder, name = posixpath.split(member.name)
            stem, _, field = name.lower().partition(".")
            if not member.isfile() or is_hidden(name):
                continue
            content: Any = archive.extractfile(member)
            record = f"{folder}/{stem}"
            if name.lower().endswith(binary):
                yield record, field, Binary(member.name, member.offset_data, content.read(limit + 1))
            elif name.lower().endswith(IMAGE_ENDINGS):
                with_image = record
            elif format_by_name(name):
                with_text = record
            if with_text == with_image == record:
                faults.pass_over_images(f"in the record {record.lstrip('/')}")
            if not format_by_name(name):
                continue
            if extension(name) not in _READ or name.lower().endswith(COMPRESSED) or member.size > limit:
                raise ConfigError(
                    f"{path} is a tar file, but {member.name} is no part of a WebDataset record; unpack it, or give "
                    f"the path tar://**/*{posixpath.splitext(name)[1]}::{path}"
                )
            yield record, field, content.read()


def _parsed(field: str, content: bytes | Binary) -> Any:
    if isinstance(content, Binary):
        return content
    return json.loads(content) if field.endswith("json") else content.decode("utf-8-sig")
