"""A record of preferences, in the forms of TRL and LLaMA-Factory, as two ordinary fine-tuning records."""

from collections.abc import Sequence
from typing import Any

from torchtitan_like.data.reading.records import Record, field_paths, is_turn, list_fields, parsed

SIDES = ("chosen", "rejected")
_QUESTIONS = ("prompt", "instruction", "input", "context", "messages", "conversations", "conversation")


def both_sides(record: Record) -> list[Record]:
    """Return two records, each with the question and one side as `completion`. A bad pair raises `ValueError`."""
    given = {key.strip().lower(): value for key, value in record.items() if value is not None}
    for side in (side for side in SIDES if not given.get(side)):
        fields = list_fields(field_paths(given))
        raise ValueError(f"a pair needs both answers, and its {side!r} is missing or empty; its fields are {fields}")
    chosen, rejected = (_turns_or_text(given.pop(side)) for side in SIDES)
    if type(chosen) is not type(rejected) or not isinstance(chosen, str | list):
        raise ValueError("'chosen' and 'rejected' must both be text, or both be messages")
    if chosen == rejected:
        raise ValueError("'chosen' and 'rejected' are equal, so there is nothing to prefer")

    shared = shared_length(chosen, rejected)
    if isinstance(chosen, str) and chosen[:shared].endswith(" "):  # As in TRL, that space begins the answers.
        shared -= 1
    if isinstance(chosen, list) and any(_role(turn) in ("user", "human") for turn in chosen[:shared]):
        # Each side is the whole chat. Beside it, `prompt` and `messages` repeat a part.
        given = {key: value for key, value in given.items() if key not in ("prompt", "messages")}
    elif given.keys() & set(_QUESTIONS):
        return [given | {"completion": side} for side in (chosen, rejected)]
    if not shared:
        raise ValueError("it has no 'prompt', and 'chosen' and 'rejected' do not begin alike; name it in `fields`")
    return [given | {"prompt": chosen[:shared], "completion": side[shared:]} for side in (chosen, rejected)]


def _turns_or_text(value: Any) -> Any:
    listed = parsed(value)
    if is_turn(listed):
        return [listed]
    return listed if isinstance(listed, list) and listed and is_turn(listed[0]) else value


def _role(turn: Any) -> str:
    return str(turn.get("role", turn.get("from"))).lower() if isinstance(turn, dict) else ""


def shared_length(*sequences: Sequence[Any]) -> int:
    """Count the items at the start that are the same in all sequences."""
    places = enumerate(zip(*sequences, strict=False))
    return next((place for place, items in places if items.count(items[0]) < len(items)), min(map(len, sequences)))
