"""Every setting with its type, default and meaning, as help text and as the reference page."""

import itertools
import json
from collections.abc import Iterable, Iterator

from pydantic.fields import FieldInfo

from torchtitan_like.config.keys import all_keys, type_name
from torchtitan_like.config.schema import JobConfig


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "unset" if value is None else json.dumps(value)


def _sections() -> Iterator[tuple[str, Iterator[tuple[str, FieldInfo]]]]:
    return itertools.groupby(all_keys(JobConfig), key=lambda entry: entry[0].split(".")[0])


def _meaning(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def help_text() -> str:
    lines = ["Settings, as --section.key VALUE or --section.key=VALUE; booleans also as --x.y and --x.no-y:"]
    for section, keys in _sections():
        lines.append(f"\n[{section}]")
        for key, field in keys:
            lines += [f"  --{key} {type_name(field.annotation)}  ({_default(field)})", f"      {_meaning(field)}"]
    return "\n".join(lines)


def key_table(keys: Iterable[tuple[str, FieldInfo]]) -> str:
    lines = ["| key | type | default | meaning |", "|---|---|---|---|"]
    for key, field in keys:
        default = _default(field)
        default = default if default in ("required", "unset") else f"`{default}`"
        cells = [f"`{key}`", type_name(field.annotation), default, _meaning(field)]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def reference_page() -> str:
    lines = [
        "## Reference",
        "",
        "Generated from the schema by `torchtitan-like config --reference`. `N` is a list index.",
    ]
    for section, keys in _sections():
        unrepeated = (entry for entry in keys if not entry[0].startswith("validation.sources.N."))
        lines += ["", f"### [{section}]", "", key_table(unrepeated)]
    return "\n".join(lines) + "\n"
