"""Finds the examples in the docs, and checks a command's flags without running it."""

import argparse
import re
import runpy
import shlex
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from markdown_it import MarkdownIt

from torchtitan_like.cli import COMMANDS
from torchtitan_like.cli.parser import Parser
from torchtitan_like.config import JobConfig, torchtitan
from torchtitan_like.config.overrides import split_flags

CHECKOUT = Path(__file__).resolve().parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
_INLINE_COMMAND = re.compile(r"(torchtitan-like|\./run_train\.sh|python scripts/\w+\.py|pip install)( .*)?")
_SAVE_AS = re.compile(r"\b(?:this|these|it)(?: \w+){0,2} as\s+`([\w/]+\.\w+)`")
_NAMED_IN_COMMENT = re.compile(r"# (\w+\.py)(?:; run with: (.*))?")


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    language: str
    """`sh` for one command of a shell block, `inline` for one in running text, or else the block's own language."""
    text: str
    file: str | None = None
    """The name under which the page tells its reader to save it."""

    def __str__(self) -> str:
        what = self.text if self.language in ("sh", "inline") else self.file or f"({self.language} block)"
        return f"{self.page.name}:{self.line}  {what}"


def tokens(page: Path) -> list[Any]:
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page: Path) -> Iterator[Example]:
    before, line = "", 0
    for token in tokens(page):
        line = token.map[0] + 1 if token.map else line
        if token.type == "inline":
            before = token.content
            spans = [child.content for child in token.children if child.type == "code_inline"]
            yield from (Example(page, line, "inline", span) for span in spans if _INLINE_COMMAND.fullmatch(span))
        elif token.type == "fence" and token.info in ("sh", "bash", "shell"):
            for found in re.finditer(r"(?m)^[^#\n](?:\\\n|.)*", token.content):
                offset = 1 + token.content.count("\n", 0, found.start())
                yield Example(page, line + offset, "sh", re.sub(r"\s*\\\n\s*", " ", found[0]))
        elif token.type == "fence" and token.content.startswith("$ "):  # Commands with their output.
            for offset, text in enumerate(token.content.splitlines(), 1):
                if text.startswith("$ "):
                    yield Example(page, line + offset, "sh", text[2:])
        elif token.type == "fence":
            named = _NAMED_IN_COMMENT.match(token.content) or _SAVE_AS.search(before)
            yield Example(page, line, token.info, token.content, named[1] if named else None)
            if named and named.lastindex == 2:
                yield Example(page, line + 1, "sh", named[2])
            before = ""


def check_flags(command: str) -> bool:
    """Raise if a program of ours would refuse the command's flags. False: the command calls none of ours."""
    words = [word for word in shlex.split(command, comments=True) if word != "..."]
    line = f" {shlex.join(words)} "
    for pattern, check in [
        (r"(?:bin/| )torchtitan-like | -m torchtitan_like ", _check_command),
        (r"run_train\.sh |train\.sbatch | -m torchtitan_like\.train ", lambda rest: _check_command(["train", *rest])),
        (r" python3? (?=scripts/\w+\.py )", _check_script),
        (r" pip install ", _check_extras),
    ]:
        if found := re.search(pattern, line):
            check(shlex.split(re.split(r" '(?:2?>\S*|\||&&)' ", line[found.end() - 1 :])[0]))
            return True
    return False


class _Parsed(BaseException):
    """Ends a program once it has its options."""


def _ending_after(owner: type, name: str) -> Any:
    original = getattr(owner, name)

    def parse(*arguments: Any) -> None:
        raise _Parsed(original(*arguments))

    return mock.patch.object(owner, name, parse)


def _check_command(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("COMMAND", "--help", "--version"):
        return
    if arguments[0] not in COMMANDS:
        raise ValueError(f"{arguments[0]} is not a command")
    if len(arguments) == 1 or "--help" in arguments:  # Running text may name a command without its arguments.
        return
    try:
        with _ending_after(Parser, "parse"):
            import_module(f"torchtitan_like.cli.{arguments[0].replace('-', '_')}").main(arguments[1:])
    except _Parsed as parsed:
        for key, text in split_flags(parsed.args[0].overrides):
            if key not in ("job.config_file", "job.custom_config_module"):
                torchtitan.read_flag(JobConfig, torchtitan.our_key(key), text)


def _check_script(arguments: list[str]) -> None:
    script = CHECKOUT / arguments[0]
    if not script.is_file():
        raise ValueError(f"{arguments[0]} does not exist")
    if len(arguments) > 1:
        with (
            mock.patch.multiple(sys, argv=arguments, path=[str(script.parent), *sys.path]),
            mock.patch.dict("os.environ"),
            _ending_after(argparse.ArgumentParser, "parse_args"),
            suppress(_Parsed),
        ):
            runpy.run_path(str(script), run_name="__main__")


def _check_extras(arguments: list[str]) -> None:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
        if unknown := set(extras.split(",")) - set(project["optional-dependencies"]):
            raise ValueError(f"{', '.join(unknown)} is not an extra")
