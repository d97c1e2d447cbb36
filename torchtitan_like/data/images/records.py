"""Taking the images out of a record, and marking where they belong in its text. A `ValueError` refuses a record."""

import re
from typing import Any

from torchtitan_like.data.images.processor import IMAGE
from torchtitan_like.data.listing.file_names import IMAGE_ENDINGS, is_remote
from torchtitan_like.data.reading.records import (
    Record,
    field_paths,
    find_field,
    image_fields,
    is_turn,
    list_fields,
    parsed,
    shown,
    value_of,
)
from torchtitan_like.data.reading.webdataset import Binary

TAG = "<image>"
"""How LLaVA's and LLaMA-Factory's data place an image in a text."""
_FIELDS = ("images", "image", "file_name")
_PART_TYPES = ("image", "image_url", "input_image")
_ANSWERS = ("completion", "output", "response")
_NAMES_IMAGES = re.compile("image|img|picture|photo|screenshot|file_name", re.IGNORECASE)
_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")


def has_images_in(record: Record) -> bool:
    try:
        rest, listed = listed_images(record, None)
        return any(listed) or bool(without_parts(rest, [])[1]) or bool(_fields_with_images(rest))
    except (ValueError, RecursionError):
        return True


def refuse_unread_images(record: Record, field: str | None, has_some: bool) -> None:
    """Refuse a record whose images the model would not get. A `field` in which it `has_some` settles the choice."""
    for name in (name for name in ("video", "videos", "audio", "audios") if has_some and value_of(record, name)):
        raise ValueError(f"it has {name!r}, and only text and images can be trained on")
    found = _fields_with_images(record)
    if field is None and has_some:
        usual = image_fields(found)
        values = [parsed(record[name]) for name in usual]
        if len(usual) > 1 and values[0] not in (values[1], [values[1]]) and values[1] != [values[0]]:
            raise ValueError(f"it has both {usual[0]!r} and {usual[1]!r} (image_field in [[data.sources]] chooses)")
    elif found and field != "" and not has_some:
        raise ValueError(
            f"its field {found[0]!r} has an image that would not be read (in [[data.sources]], image_field = "
            f'"{found[0]}" reads it, and image_field = "" only the text)'
        )


def _fields_with_images(record: Record) -> list[str]:
    """Return those with a usual name, those with an image's bytes, and those whose name and path both suggest one."""

    def is_image(name: str, item: Any) -> bool:
        item = item.get("bytes") or item.get("path") if isinstance(item, dict) else item
        if isinstance(item, bytes):
            return item.startswith(_STARTS) or item[8:12] in (b"WEBP", b"avif")
        is_path = isinstance(item, str) and _NAMES_IMAGES.search(name) and not is_remote(item)
        return bool(is_path) and item.lower().endswith(IMAGE_ENDINGS)

    return [
        name
        for name, value in record.items()
        for items in [value if isinstance(value, list) else [value]]
        if (image_fields([name]) and parsed(value) and any(items)) or any(is_image(name, item) for item in items)
    ]


def listed_images(record: Record, field: str | None) -> tuple[Record, list[Any]]:
    """Return the rest of the record, and the items of its field of images. In a tar file those are its members."""
    members = {key: value for key, value in record.items() if isinstance(value, Binary)}
    names = [name for wanted in ([field] if field else _FIELDS) if (name := find_field(wanted, record))]
    names = [
        name for name in names if name != "file_name" or field or str(record[name]).lower().endswith(IMAGE_ENDINGS)
    ]
    values = [value_of(record, field)] if field else [record[name] for name in names]
    value = parsed(next(filter(None, values), None))
    listed = value if isinstance(value, list) else [value] if value else []
    if members and not isinstance(value, Binary):
        named = [_member(item, members) for item in listed]
        are_named = any(named) and all(member or not item for member, item in zip(named, listed, strict=True))
        listed = named if are_named else list(members.values())
    taken = {*names, *members, *(find_field(usual, record) for usual in _FIELDS[:2])}
    rest = {key: value for key, value in record.items() if key not in taken}
    return rest, listed if field != "" else []


def _member(name: Any, members: dict[str, Binary]) -> Binary | None:
    found = (each for field, each in members.items() if name in (field, each.name, each.name.rpartition("/")[2]))
    return next(found, None)


def without_parts(
    record: Record, listed: list[Any], text_field: str = "text", mark: str = IMAGE
) -> tuple[Record, list[Any]]:
    """Turn each part of the type `image` into the text `mark`. Return the record, and each part's image.

    That is the one that the part names, which may be among the `listed`, or else the next of those.
    """
    unused, found = [image for image in listed if image], list[Any]()
    holders = ("content", "value", "texts", text_field.rpartition(".")[2].lower())

    def visit(value: Any, may_be_part: bool) -> Any:
        if isinstance(value, str) and '"type"' in value and isinstance(turns := parsed(value), list):
            return visit(turns, False) if turns and is_turn(turns[0]) else value  # A table may hold them as JSON text.
        if isinstance(value, list):
            return [visit(item, may_be_part) for item in value]
        if not isinstance(value, dict):
            return value
        if not (may_be_part and value.get("type") in _PART_TYPES):
            return {key: visit(item, key.lower() in holders and isinstance(item, list)) for key, item in value.items()}
        own = next(filter(None, map(value.get, ("image", "path", "url", "image_url"))), None)
        same = [place for place, image in enumerate(unused) if not own or _name_of(image) == _name_of(own)]
        found.append(unused.pop(same[0]) if same else own)
        return {"type": "text", "text": mark}

    in_order = sorted(record, key=lambda key: key.strip().lower() in _ANSWERS)
    changed = visit({key: record[key] for key in in_order}, False)
    return changed, found + (unused if found else [])


def _name_of(image: Any) -> Any:
    return image.get("path") or image.get("url") or image if isinstance(image, dict) else image


def with_messages(record: Record) -> Record:
    """Turn `texts` of {user, assistant}, as The Cauldron and FineVision have them, into `messages`."""
    pairs, roles = record.get("texts"), ("user", "assistant")
    if not (pairs and isinstance(pairs, list) and all(isinstance(p, dict) and p.keys() >= set(roles) for p in pairs)):
        return record
    messages = [{"role": role, "content": pair[role]} for pair in pairs for role in roles]
    return {key: value for key, value in record.items() if key != "texts"} | {"messages": messages}


def placed(texts: list[str], first: int, count: int) -> list[str]:
    """Return the texts with an `IMAGE` for each of so many images: for their tags, or else before the text `first`."""
    marks, tags = (sum(text.count(mark) for text in texts) for mark in (IMAGE, TAG))
    if count and not marks and not tags:
        return [IMAGE * count * (number == first) + text for number, text in enumerate(texts)]
    if count and not marks:
        texts, marks = [text.replace(TAG, IMAGE) for text in texts], tags
    if marks != count:
        raise ValueError(f"its text has places for {marks} image{'s' * (marks != 1)}, and it has {count}")
    return texts


def document_of(record: Record, listed: list[Any], text_field: str) -> str:
    """Return the text of a captioned image, or of a document that interleaves text and images."""
    names = [text_field, *(("texts", "caption", "content") if text_field == "text" else ())]
    name, value = next(((n, value) for n in names if (value := value_of(record, n)) is not None), ("", None))
    if value is None:
        fields = list_fields(field_paths(record))
        raise ValueError(f"no field {text_field!r}; its fields are {fields} (text_field in [[data.sources]] chooses)")
    items = value if isinstance(value, list) else [value]
    if len(items) == len(listed) > 0 and all(bool(a) != bool(b) for a, b in zip(items, listed, strict=True) if b):
        # As in OBELICS, each place has a text or an image. Only neighbouring texts need something between them.
        before = [None, *items]
        return "".join(
            IMAGE if image else "\n\n" * bool(earlier and text) + _text(text or "")
            for earlier, text, image in zip(before, items, listed, strict=False)
        )
    if len(items) > 1 and all(isinstance(item, str) for item in items):
        raise ValueError(f'it has {len(items)} texts; text_field = "{name}.*" in [[data.sources]] takes each')
    return "".join(_text(item.get("text") if isinstance(item, dict) else item) for item in items)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"its text is {shown(value)}, which is no text")
    return value
