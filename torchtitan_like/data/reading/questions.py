"""A task's file: multiple-choice and cloze questions, as JSON Lines, JSON, CSV or Parquet."""

import itertools
import re
from contextlib import closing
from string import ascii_uppercase
from typing import Any, NamedTuple

from torchtitan_like.config.data import Task
from torchtitan_like.data.reading.readers import HALF_A_PAIR, read_records
from torchtitan_like.data.reading.records import Record, list_fields, parsed, shown, value_of
from torchtitan_like.data.reading.unpacking import RecordFaults, is_valid
from torchtitan_like.errors import ConfigError

_USUAL_NAMES = {
    "context": ("context", "question", "prompt", "query", "ctx"),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "label", "gold", "answerKey", "completion", "target"),
}


class Question(NamedTuple):
    line: int
    context: str
    choices: list[str]
    """Of a cloze question, the answer alone."""
    right: int


def read_questions(task: Task) -> list[Question]:
    faults, questions = RecordFaults(task.path or "", how_to_skip="remove it"), list[Question]()
    try:
        with open(faults.path, "rb") as file, closing(read_records(file, faults)) as records:
            for line, record in itertools.islice(records, task.limit):
                try:
                    questions.append(_question(line, record, task))
                except ValueError as error:
                    raise ConfigError(f"{task.path}, line {line}: {error}") from None
                if (len(questions[-1].choices) > 1) != (len(questions[0].choices) > 1):
                    faults.add(line, "only some of the questions have choices")
    except OSError as error:
        raise ConfigError(f"validation.tasks: cannot read {task.path}: {error.strerror}") from None
    if not questions:
        raise ConfigError(f"validation.tasks: {task.path} has no questions")
    return questions


def _question(line: int, record: Record, task: Task) -> Question:
    context, choices, answer = (_field(record, usual, task) for usual in _USUAL_NAMES)
    if context is answer is None and isinstance(text := value_of(record, "text"), str):  # As in LAMBADA.
        context, _, answer = text.rstrip().rpartition(" ")
    if context is None or answer is None:
        missing, filled = "context" if context is None else "answer", [k for k, v in record.items() if v is not None]
        raise ValueError(f"no {missing} among {list_fields(filled)}; fill it in, or name it in the task's `fields`")
    choices = _lettered(record) if choices is None else parsed(choices)
    if choices is None and not task.fields and len(_text(answer).strip()) == 1 and _are_numbered(record):
        raise ValueError(f"no choices among {list_fields(record)}; list their fields in the task's `fields.choices`")
    labels = choices.get("label") if isinstance(choices, dict) else None  # As in ARC.
    choices = choices.get("text", choices) if isinstance(choices, dict) else choices
    if choices is not None and not (isinstance(choices, list) and len(choices) > 1):
        raise ValueError(f'the choices are {shown(choices)}; give a list of two or more, such as ["yes", "no"]')
    texts = [_text(each) for each in (context, *(choices or [answer]))]
    if not all(text.strip() for text in texts[1:]):
        raise ValueError("an answer is empty")
    return Question(line, texts[0], texts[1:], _right(answer, texts[1:], labels) if choices else 0)


def _lettered(record: Record) -> list[Any] | None:
    """The fields A, B and so on, as in MMLU. A table's last may be empty."""
    values = list(itertools.takewhile(lambda value: value is not None, (value_of(record, x) for x in ascii_uppercase)))
    while values[-1:] == [""]:
        values.pop()
    return values if len(values) > 1 else None


def _are_numbered(record: Record) -> bool:
    """Whether two fields differ only in their last character. Whether such choices count from 0 or 1 is not known."""
    stems = [str(name)[:-1] for name in record]
    return len(set(stems)) < len(stems)


def _field(record: Record, usual: str, task: Task) -> Any:
    if named := next((name for key, name in (task.fields or {}).items() if key == usual), None):
        for name in [named] if isinstance(named, str) else named:
            if value_of(record, name) is None:
                raise ValueError(f"no field {name!r}; its fields are {list_fields(record)}")
        return value_of(record, named) if isinstance(named, str) else [value_of(record, name) for name in named]
    found = {name: value for name in _USUAL_NAMES[usual] if (value := value_of(record, name)) is not None}
    if len(found) > 1:
        raise ValueError(f"the {usual} could be {' or '.join(found)}; choose one in the task's `fields`")
    return next(iter(found.values()), None)


def _text(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise ValueError(f"{shown(value)} is no text")
    if not is_valid(str(value)):
        raise ValueError(HALF_A_PAIR)
    return str(value)


def _right(answer: Any, choices: list[str], labels: Any) -> int:
    """A number counts from 0. Text may be a choice, its label or letter, or such a number, but only one of those."""
    places, text = range(len(choices)), _text(answer).strip()
    if isinstance(labels, list) and answer in labels[: len(choices)]:
        return labels.index(answer)
    meant = {place for place in places if choices[place].strip() == text and isinstance(answer, str)}
    if re.fullmatch(r"\d{1,9}(\.0)?", text):
        meant |= {int(float(text))} & set(places)
    elif len(text) == 1 and not meant:
        meant = {ord(text.upper()[0]) - ord("A")} & set(places)
    if len(meant) != 1:
        what = "could be a choice or a choice's number" if meant else f"is none of the {len(choices)} choices"
        raise ValueError(f"the answer {shown(answer)} {what}; give its letter, or its number counted from 0")
    return meant.pop()
