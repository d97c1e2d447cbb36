"""A task's file: multiple-choice and cloze questions, as JSON Lines, JSON, CSV or Parquet."""

import itertools
import json
import re
from contextlib import closing, suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from torchtitan_like.config.data import Task
from torchtitan_like.data.reading.readers import HALF_A_PAIR, Reader
from torchtitan_like.data.reading.records import (
    QUESTION_PARTS,
    Record,
    find_field,
    list_fields,
    parsed,
    shown,
    unread_texts,
    value_of,
)
from torchtitan_like.data.reading.unpacking import RecordFaults, is_valid
from torchtitan_like.errors import ConfigError

_USUAL_NAMES = {
    "context": ("context", "question", "prompt", "query", "ctx"),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "label", "gold", "answerKey", "completion", "target"),
}
_FORMS = ("text", "letter", "number_from_0", "number_from_1")
_NUMBERED = re.compile(r"(\D*?)[ _.-]?(\d{1,2}|(?<=[ _.-])[A-Za-z]|(?<=[a-z])[A-Z]|(?<=^op)[a-e])")


class Question(NamedTuple):
    line: int
    context: str
    choices: list[str]
    """Of a cloze question, the answer alone."""
    right: int


class _Asked(NamedTuple):
    line: int
    context: str
    choices: list[str]
    answer: Any
    meanings: dict[str, int]
    """The choice that the answer names, for each way of reading it in which it names one."""


def read_questions(task: Task) -> list[Question]:
    """Read a task's file. Records past its limit only help to tell what the answers mean."""
    faults, asked = RecordFaults(task.path or "", how_to_skip="remove it"), list[_Asked]()
    try:
        with open(faults.path, "rb") as file, closing(Reader(faults).records(file)) as records:
            for line, record in itertools.islice(records, task.limit):
                try:
                    asked.append(_question(line, record, task))
                except ValueError as error:
                    raise ConfigError(f"{task.path}, line {line}: {error}") from None
                if (len(asked[-1].choices) > 1) != (len(asked[0].choices) > 1):
                    faults.add(line, "only some of the questions have choices")
            forms = set(_FORMS).intersection(*(each.meanings for each in asked))
            with suppress(ValueError):
                for line, record in itertools.islice(records, 1000 if len(forms) > 1 else 0):
                    forms = forms.intersection(_question(line, record, task).meanings) or forms
    except OSError as error:
        raise ConfigError(f"validation.tasks: cannot read {task.path}: {error.strerror}") from None
    if not asked:
        raise ConfigError(f"validation.tasks: {task.path} has no questions")
    return [Question(each.line, each.context, each.choices, _right(each, forms, task)) for each in asked]


def _question(line: int, record: Record, task: Task) -> _Asked:
    rest = dict(record)
    context, choices, answer = (_take(record, rest, usual, task) for usual in _USUAL_NAMES)
    if context is answer is None and isinstance(text := value_of(record, "text"), str):  # As in LAMBADA.
        context, _, answer = text.rstrip().rpartition(" ")
    if context is None or answer is None:
        missing, filled = "context" if context is None else "answer", [k for k, v in record.items() if v is not None]
        raise ValueError(f"no {missing} among {list_fields(filled)}; fill it in, or name it in the task's `fields`")
    if isinstance(context, list) and "context" in (task.fields or {}):
        context = "\n".join(filter(None, map(_text, context)))
    choices = _lettered(record) if choices is None else parsed(choices)
    may_drop = {name.strip().lower() for name in task.may_drop or ()}
    rest = {name: value for name, value in rest.items() if name.strip().lower() not in may_drop}
    if choices is None and (columns := _choice_fields(rest)):
        named = _fields_with(task, choices=columns if len(columns) > 1 else columns[0])
        raise ValueError(f"no choices among {list_fields(record)}; {_in_the_task(task, named, columns)}")
    labels = choices.get("label") if isinstance(choices, dict) else None  # As in ARC.
    if isinstance(choices, dict):
        labels, choices = (labels, choices["text"]) if "text" in choices else (list(choices), list(choices.values()))
    if choices is not None and not (isinstance(choices, list) and len(choices) > 1):
        raise ValueError(f'the choices are {shown(choices)}; give a list of two or more, such as ["yes", "no"]')
    texts = [_text(each) for each in (context, *(choices or [answer]))]
    if not all(text.strip() for text in texts[1:]):
        raise ValueError("an answer is empty")
    for name in (name for name in rest if name.strip().lower() in ("image", "images") and rest[name]):
        raise ValueError(f"it has {name!r}, and a task is asked in text alone; {_in_the_task(task, '', [name])}")
    for name in unread_texts(rest, texts):
        if "context" not in (task.fields or {}) or name.strip().lower() in QUESTION_PARTS:
            own: Any = (task.fields or {}).get("context") or [find_field(n, record) for n in _USUAL_NAMES["context"]]
            parts = [name, *filter(None, [own] if isinstance(own, str) else own)]
            named = _fields_with(task, context=parts) if isinstance(record[name], str) else ""
            raise ValueError(f"its field {name!r} would not be read; {_in_the_task(task, named, [name])}")
    meanings = _meanings(answer, texts[1:], labels) if choices else dict.fromkeys(_FORMS, 0)
    return _Asked(line, texts[0], texts[1:], answer, meanings)


def _fields_with(task: Task, **more: Any) -> str:
    names = dict[str, Any]([*(task.fields or {}).items(), *more.items()])
    fields = ", ".join(f"{key} = {json.dumps(name)}" for key, name in names.items())
    return f"fields = {{ {fields} }}"


def _in_the_task(task: Task, fields: str, dropped: list[str]) -> str:
    reads = f"{fields} reads that, and " if fields else ""
    return f"in [[validation.tasks]], {reads}may_drop = {json.dumps([*(task.may_drop or ()), *dropped])} leaves it out"


def _lettered(record: Record) -> list[Any] | None:
    """Return the choices in the fields A, B and so on, as in MMLU. A table's last may be empty."""
    values = list(itertools.takewhile(lambda value: value is not None, (value_of(record, x) for x in ascii_uppercase)))
    while values[-1:] == [""]:
        values.pop()
    return values if len(values) > 1 else None


def _choice_fields(record: Record) -> list[str]:
    """Return the fields that look like choices: a list of texts, or a series such as `option1`, `option2`."""
    by_stem: dict[str, list[str]] = {}
    for name, value in record.items():
        if isinstance(listed := parsed(value), list) and len(listed) > 1:
            return [name]
        if value is not None and (numbered := _NUMBERED.fullmatch(name.strip())):
            by_stem.setdefault(numbered[1].lower(), []).append(name)
    return next((names for names in by_stem.values() if len(names) > 1), [])


def _take(record: Record, rest: Record, usual: str, task: Task) -> Any:
    """Return the value of one of the usual fields, and remove what it comes from from `rest`."""
    named = next((name for key, name in (task.fields or {}).items() if key == usual), None)
    names = [named] if isinstance(named, str) else named or _USUAL_NAMES[usual]
    found = {name: value for name in names if (value := value_of(record, name)) is not None}
    for name in names:
        rest.pop(find_field(name, record) or "", None)
        if named and name not in found:
            raise ValueError(f"no field {name!r}; its fields are {list_fields(record)}")
    if isinstance(named, list):
        return list(found.values())
    if len(found) > 1:
        fix = _fields_with(task, **{usual: list(found) if usual == "context" else next(iter(found))})
        raise ValueError(f"the {usual} could be {' or '.join(found)}; say which in [[validation.tasks]], as by {fix}")
    return next(iter(found.values()), None)


def _text(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise ValueError(f"{shown(value)} is no text")
    if not is_valid(str(value)):
        raise ValueError(HALF_A_PAIR)
    return str(value)


def _meanings(answer: Any, choices: list[str], labels: Any) -> dict[str, int]:
    text, stripped = _text(answer).strip(), [choice.strip() for choice in choices]
    if isinstance(labels, list) and answer in labels[: len(choices)]:
        return dict.fromkeys(_FORMS, labels.index(answer))
    meant = {"text": stripped.index(text)} if text in stripped else {}
    if re.fullmatch(r"\d{1,9}(\.0)?", text):
        meant |= {"number_from_0": int(float(text)), "number_from_1": int(float(text)) - 1}
    elif letter := re.fullmatch(r"\(?([A-Za-z])[).]?", text):
        meant["letter"] = ascii_uppercase.index(letter[1].upper())
    return {form: place for form, place in meant.items() if 0 <= place < len(choices)}


def _right(asked: _Asked, forms: set[str], task: Task) -> int:
    """Return the number of the right choice.

    `forms` are the readings that fit every answer of the file. If there is none, each answer must be clear by itself.
    """
    allowed = [task.answer_is] if task.answer_is else [form for form in forms or _FORMS if form != "number_from_1"]
    meant = {form: asked.meanings[form] for form in _FORMS if form in allowed and form in asked.meanings}
    if not meant and not task.answer_is and forms and "number_from_0" in asked.meanings:
        return asked.meanings["number_from_0"]  # Another answer, which fits only when counted from 1, is refused.
    if len(set(meant.values())) == 1:
        return next(iter(meant.values()))
    what = (
        "could be a choice or a choice's number or letter" if meant else f"is none of the {len(asked.choices)} choices"
    )
    ways = " or ".join(f'answer_is = "{form}"' for form in meant or asked.meanings)
    fix = f"set {ways} in [[validation.tasks]]" if ways else "give its text, its letter, or its number counted from 0"
    raise ConfigError(f"{task.path}, line {asked.line}: the answer {shown(asked.answer)} {what}; {fix}")
