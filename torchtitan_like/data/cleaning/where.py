"""A source's `where`: which records match a condition, and which documents those became."""

import datetime
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, partial, total_ordering
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from jinja2 import TemplateError, Undefined, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.listing.files import DataFile, fetch
from torchtitan_like.data.ordering.stream import NO_RANGES, StoredFile, Stream
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.remembered import Arrays, remembered
from torchtitan_like.data.reading.records import Record, shown, unfolded, value_of
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError

MAX_CHARACTERS = 10_000
_FILTERS = ("length", "lower", "upper", "trim", "abs", "wordcount")
_TESTS = ("defined", "undefined")
_OPERATORS = (nodes.And, nodes.Or, nodes.Not, nodes.Compare, nodes.Operand, nodes.Neg, nodes.Add, nodes.Sub, nodes.Div)
_VALUES = (nodes.Const, nodes.List, nodes.Tuple, nodes.Name)
_NUMBER, _TRUTH = "a number", "true or false"
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_EXAMPLE = "a condition looks like meta.score >= 3 and lang in ['en', 'de']"


class _Missing(Undefined):
    """A field that the record lacks equals nothing, and is neither greater nor less than anything."""

    def _false(self, other: Any) -> bool:
        return False

    def _true(self, other: Any) -> bool:
        return True

    def _missing(self, other: Any = None) -> "_Missing":
        return self

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _false  # type: ignore[assignment]
    __ne__, __hash__ = _true, Undefined.__hash__
    __add__ = __radd__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __neg__ = __abs__ = _missing  # type: ignore[assignment]


@total_ordering
class _Moment:
    """A table's date, time or timestamp. It compares with another, and with text such as `2024-01-31T12:00`.

    A date is its day's midnight, and a moment without a time zone is in UTC.
    """

    def __init__(self, value: datetime.date | datetime.time) -> None:
        if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
            value = datetime.datetime.combine(value, datetime.time())
        self.value: Any = value if value.tzinfo else value.replace(tzinfo=datetime.UTC)

    def _of(self, other: Any) -> Any:
        if isinstance(other, _Moment):
            return other.value
        is_time = isinstance(self.value, datetime.time)
        with suppress(TypeError, ValueError):
            return _Moment((datetime.time if is_time else datetime.datetime).fromisoformat(other)).value
        what = "time, such as '12:30'" if is_time else "date, such as '2024-01-31' or '2024-01-31 12:30'"
        raise ValueError(f"{shown(other)} is no {what}")

    def __eq__(self, other: object) -> bool:
        return NotImplemented if isinstance(other, _Missing) else bool(self.value == self._of(other))

    def __lt__(self, other: object) -> bool:
        return NotImplemented if isinstance(other, _Missing) else bool(self.value < self._of(other))

    def __hash__(self) -> int:
        return hash(self.value)


def _comparable(value: Any) -> Any:
    """Convert the types that tables have and JSON lacks."""
    if isinstance(value, datetime.date | datetime.time):
        return _Moment(value)
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return float(value) if isinstance(value, Decimal) else value


def _unless_missing(change: Callable[..., Any], value: Any, *arguments: Any, **options: Any) -> Any:
    return value if isinstance(value, _Missing) else change(value, *arguments, **options)


def _is_within(value: Any, others: Any) -> bool:
    return not isinstance(value, _Missing) and value in others


class Condition(NodeTransformer):
    """An expression of Jinja's, of which only comparisons, logic and a few filters are allowed.

    Each field such as `meta.score` becomes a plain variable, so the expression never reaches an attribute of an object.
    """

    def __init__(self, text: str) -> None:
        self.text, self.fields = text, list[str]()
        self._meanings: dict[str, str] = {}
        """For fields that are used as `a number` or as `true or false`. CSV has only text, which is converted."""
        self.optional, self.texts = set[str | None](), set[str | None]()
        """The fields of which it asks whether they are defined, and those that it compares with text."""
        if len(text) > MAX_CHARACTERS:
            raise ConfigError(f"where has {len(text):,} characters, and may have {MAX_CHARACTERS:,}")
        environment = ImmutableSandboxedEnvironment()
        filters: dict[str, Any] = {name: partial(_unless_missing, environment.filters[name]) for name in _FILTERS}
        environment.filters = filters | {"is_within": _is_within}
        try:
            body = environment.parse(f"{{% set matches = {text} %}}").body
            if len(body) > 1 or not isinstance(assignment := body[0], nodes.Assign):
                raise self._refusal("is more than one condition")
            self._note_meaning([assignment.node], _TRUTH)
            assignment.node = self.visit(assignment.node)
            self._template = environment.from_string(nodes.Template([assignment], lineno=1))
        except (TemplateError, RecursionError, SyntaxError, MemoryError) as error:
            raise self._refusal(f"cannot be read ({error})") from None

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        if field := _field_of(node):
            if field not in self.fields:
                self.fields.append(field)
            return nodes.Name(f"field_{self.fields.index(field)}", "load", lineno=1)
        is_filter = isinstance(node, nodes.Filter) and node.name in _FILTERS
        is_test = isinstance(node, nodes.Test) and node.name in _TESTS
        if not (is_filter or is_test or isinstance(node, (*_OPERATORS, *_VALUES))):
            allowed = f"fields, constants, comparisons, and, or, not, + - /, `is defined` and | {', '.join(_FILTERS)}"
            raise self._refusal(f"may have only {allowed}")
        if isinstance(node, nodes.Const) and node.value is None:
            raise self._refusal("has `none`; write `FIELD is defined` for a field that is there and not null")
        if isinstance(node, nodes.Test):
            self.optional.add(_field_of(node.node))
        if isinstance(node, nodes.Compare):
            sides = [node.expr, *(operand.expr for operand in node.ops)]
            are_ranked = all(map(_field_of, sides)) and node.ops[0].op in ("lt", "lteq", "gt", "gteq")
            if are_ranked or any(_is_constant(side, int, float) for side in sides):
                self._note_meaning(sides, _NUMBER)
            elif any(_is_constant(side, bool) for side in sides):
                self._note_meaning(sides, _TRUTH)
            elif any(_is_constant(side, str) for side in sides):
                self.texts.update(map(_field_of, sides[:1] if node.ops[0].op in ("in", "notin") else sides))
            if len(sides) == 2 and node.ops[0].op in ("in", "notin"):
                within = nodes.Filter(self.visit(sides[0]), "is_within", [self.visit(sides[1])], [], None, None)
                return (within if node.ops[0].op == "in" else nodes.Not(within)).set_lineno(1)
        elif isinstance(node, nodes.BinExpr | nodes.UnaryExpr):
            is_logic = isinstance(node, nodes.And | nodes.Or | nodes.Not)
            self._note_meaning(node.iter_child_nodes(), _TRUTH if is_logic else _NUMBER)
        return self.generic_visit(node)

    def _note_meaning(self, operands: Iterable[nodes.Node], meaning: str) -> None:
        self._meanings |= dict.fromkeys(filter(None, map(_field_of, operands)), meaning)

    def matches(self, values: list[Any]) -> bool:
        """`values` has one for each of `fields`, or None. A `ValueError` says why they cannot be compared."""
        variables = {}
        for number, (field, value) in enumerate(zip(self.fields, values, strict=True)):
            if isinstance(value, str) and (meaning := self._meanings.get(field)):
                try:
                    spelling = value.strip().lower()
                    value = None if not spelling else float(spelling) if meaning == _NUMBER else _TRUTHS[spelling]
                except (ValueError, KeyError):
                    raise ValueError(f"{field} holds {shown(value)}, not {meaning}") from None
            variables[f"field_{number}"] = _Missing() if value is None else value
        try:
            result = self._template.make_module(variables, shared=True).matches  # type: ignore[attr-defined]
        except (TypeError, ArithmeticError, TemplateError) as error:
            raise ValueError(str(error)) from None
        if not isinstance(result, bool | Undefined):
            raise ValueError(f"it gives {shown(result)}, not true or false")
        return bool(result)

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"where = {self.text[:200]!r} {problem}; {_EXAMPLE}")


condition_of = lru_cache(Condition)


def _field_of(node: nodes.Node) -> str | None:
    """Return `a.b` for `a.b` and for `a["b"]`."""
    if isinstance(node, nodes.Getattr) and (outer := _field_of(node.node)):
        return f"{outer}.{node.attr}"
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const) and (outer := _field_of(node.node)):
        return f"{outer}.{node.arg.value}"
    return node.name if isinstance(node, nodes.Name) else None


def _is_constant(node: nodes.Node, *kinds: type) -> bool:
    if isinstance(node, nodes.List | nodes.Tuple | nodes.Neg):
        return any(_is_constant(inner, *kinds) for inner in node.iter_child_nodes())
    return isinstance(node, nodes.Const) and type(node.value) in kinds


def verdicts(file: DataFile, recipe: Recipe, folder: Path, downloaded: Path | None = None) -> Arrays:
    """Return each record's line and whether it `matches`, the lines of the `failures`, and the first one's `problem`.

    For each of the condition's fields, it counts the records that are `lacking` it, and those that have `texts` there.
    """

    def judge() -> Arrays:
        condition = condition_of(recipe.source.where or "")
        lines, matches, failures, problem = array("q"), array("b"), array("q"), ""
        lacking, texts = [0] * len(condition.fields), [0] * len(condition.fields)
        with TemporaryDirectory(dir=folder if folder.exists() and is_remote(file.path) else None) as scratch:
            for line, record in _records(downloaded or fetch(file, Path(scratch, "download")), file, recipe):
                values = [_comparable(value_of(record, field)) for field in condition.fields]
                for number, value in enumerate(values):
                    lacking[number] += value is None
                    texts[number] += isinstance(value, str | _Moment)
                try:
                    matches.append(condition.matches(values))
                except ValueError as error:
                    matches.append(False)
                    failures.append(line)
                    problem = problem or str(error)
                lines.append(line)
        numbers = {"lines": lines, "failures": failures, "lacking": lacking, "texts": texts}
        found: Arrays = {key: np.array(each, np.int64) for key, each in numbers.items()}
        return found | {"matches": np.array(matches, bool), "problem": np.array(problem)}

    return remembered(folder, ("verdicts", recipe.source.where, file), judge)


def _records(path: Path, file: DataFile, recipe: Recipe) -> Iterator[tuple[int, Record]]:
    """Give the records that became documents. Tokenising has reported the broken ones already."""
    field, faults = recipe.source.text_field, RecordFaults(file.path, skip=True)
    with path.open("rb") as opened:
        for line, whole in recipe.reader(file, faults).records(opened):
            for record in unfolded(whole, field):
                if recipe.kind != "text" or recipe.with_images or value_of(record, field):
                    yield line, whole | record


def find_rejected(stream: Stream, recipe: Recipe, name: str, checks_fields: bool) -> tuple[np.ndarray, list[str]]:
    """Return the ranges of the documents whose records do not match, and what to tell the user."""
    condition = condition_of(recipe.source.where or "")
    ranges, count, records, failures, first_failure = [NO_RANGES], 0, 0, 0, ""
    lacking, texts = np.zeros((2, len(condition.fields)), np.int64)
    for file in stream.files:
        found = verdicts(file.shard.files[file.number], recipe, file.shard.folder)
        for line in found["failures"][:1]:
            place, problem = f"{file.part.path}, line {line}", found["problem"]
            if not recipe.skip_errors:
                fix = f"mend it, or {RecordFaults.how_to_skip}"
                raise ConfigError(f"{place}: where = {condition.text!r} fails: {problem}; {fix}")
            failures, first_failure = failures + len(found["failures"]), first_failure or f"{place} ({problem})"
        each = 2 if recipe.pairs else 1  # The documents that a record becomes.
        rejected = ~_by_document(file, found["lines"].repeat(each), found["matches"].repeat(each))
        edges = np.append(file.documents()[:, 0], file.start + file.part.tokens)
        ranges.append(edges[np.diff(rejected, prepend=False, append=False)].reshape(-1, 2))  # Neighbours are joined.
        count, records = count + int(rejected.sum()), records + len(found["lines"])
        lacking, texts = lacking + found["lacking"], texts + found["texts"]
    dropped, documents = np.concatenate(ranges), sum(part.documents for part in stream.parts)
    remark = f"where dropped {count:,} of {documents:,} documents"
    if count:
        remark += ", the first at {}, line {}".format(*stream.place(dropped[0, 0]))
    remark += f"; it fails on {failures:,}, the first at {first_failure}" if failures else ""
    for field, missing, as_text in zip(condition.fields, lacking.tolist(), texts.tolist(), strict=True):
        if checks_fields and missing and missing == records and field not in condition.optional:
            raise ConfigError(
                f"where of {name} names {field!r}, which no record of {stream.files[0].part.path} has; "
                f"if other files have it, add `{field} is defined`"
            )
        if checks_fields and missing < records and not as_text and field in condition.texts:
            raise ConfigError(
                f"where of {name} compares {field!r} with text, which no record of {stream.files[0].part.path} has "
                "there; write a number without quotes, and for a list `'TEXT' in FIELD`"
            )
        remark += f"; {missing:,} lack {field}" if missing else ""
    return dropped, [remark]


def _by_document(file: StoredFile, lines: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Return whether each document of a file matches, given that for each record.

    A document knows its line. Where a line has several records, as in a JSON array, they go in order.
    """
    own = file.column("lines")
    first, stop = lines.searchsorted(own, "left"), lines.searchsorted(own, "right")
    own_first, own_stop = own.searchsorted(own, "left"), own.searchsorted(own, "right")
    in_order = stop - first == own_stop - own_first
    sums = np.append(0, matches.cumsum())
    agree = (sums[stop] == sums[first]) | (sums[stop] - sums[first] == stop - first)
    for line in own[(first == stop) | ~(in_order | agree)][:1]:
        raise ConfigError(
            f"{file.part.path}, line {line}: where cannot tell which record a document is from; write one on each line"
        )
    return matches[first + np.where(in_order, np.arange(len(own)) - own_first, 0)]
