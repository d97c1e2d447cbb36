"""Rendering a Hugging Face chat template, and finding what the assistant says in the result."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from os.path import commonprefix
from typing import Any, NoReturn

from torchtitan_like.errors import ConfigError

Message = dict[str, Any]
Spans = list[tuple[int, int]]

PLAIN_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
"""Works with any tokenizer: the only token that it needs is EOS, which ends each answer."""

_OPEN, _CLOSE, _OTHER = "\ufdd1", "\ufdd2", "\ufdd3"  # Unicode keeps these for a program's own use.


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would escape HTML.


class ChatTemplate:
    """A template comes with a downloaded tokenizer, so it runs in Jinja's sandbox."""

    def __init__(self, settings: Mapping[str, Any], specials: re.Pattern[str], name: str = "default") -> None:
        import jinja2.sandbox

        source = settings.get("chat_template")
        if isinstance(source, list):  # Several, by name.
            by_name = {entry["name"]: entry["template"] for entry in source}
            source = by_name.get(name, by_name.get("default"))
        if not isinstance(source, str):
            raise ConfigError(
                'the tokenizer has no chat template; set data.chat_template to "plain", a Jinja file, '
                "or the folder or hub id of a tokenizer that has one"
            )
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters.update(tojson=_to_json, generated=lambda text: _OPEN + text + _CLOSE)
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        # `transformers` adds the block {% generation %}, with which a template marks the assistant's part itself.
        source, self._marks = re.subn(r"({%[-+]?\s*)generation\b", r"\1filter generated", source)
        try:
            self._template = sandbox.from_string(re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endfilter", source))
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template, line {error.lineno}: {error.message}") from None
        tokens = {key: value for key, value in settings.items() if key.endswith("_token") and value}
        self._tokens = {key: value["content"] if isinstance(value, dict) else value for key, value in tokens.items()}
        self._specials = specials

    def render(self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False) -> str:
        return self._marked(messages, tools, add_generation_prompt).replace(_OPEN, "").replace(_CLOSE, "")

    def _marked(self, messages: list[Message], tools: Any, add_generation_prompt: bool) -> str:
        variables = {"tools": tools, "documents": None, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render(messages=messages, **variables, **self._tokens)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the chat template refuses it ({error})") from None

    def with_answers(self, messages: list[Message], tools: Any, first: int = 0) -> tuple[str, Spans]:
        """The chat as text, and where the assistant's turns are in it, from message `first` on."""
        text = self.render(messages, tools)
        if self._marks:
            marks = re.finditer(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", self._marked(messages, tools, False))
            spans = [(mark.start() - 2 * done, mark.end() - 2 * done - 2) for done, mark in enumerate(marks)]
            after = self._answer_start(text, messages, tools, first) if first else 0
            return text, [span for span in spans if span[1] > after]
        turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
        return text, [self._answer(text, messages, tools, turn) for turn in turns]

    def _answer_start(self, text: str, messages: list[Message], tools: Any, turn: int) -> int:
        """An answer starts where generating it would."""
        if turn == 0:
            return max(0, text.find(messages[0].get("content", "").strip()))
        prompt = self.render(messages[:turn], tools, add_generation_prompt=True)
        if not text.startswith(prompt):
            # The template writes a last question differently, as Mistral's does. Then this is where another answer
            # would first make a difference.
            other = {"role": messages[turn]["role"], "content": _OTHER}
            prompt = self.render([*messages[:turn], other, *messages[turn + 1 :]], tools)
        return len(commonprefix([prompt, text]))  # noqa: RUF071

    def _answer(self, text: str, messages: list[Message], tools: Any, turn: int) -> tuple[int, int]:
        """It ends with the token that ends the turn, which the model must learn in order to stop."""
        start, so_far = self._answer_start(text, messages, tools, turn), self.render(messages[: turn + 1], tools)
        if text.startswith(so_far):
            last = [*self._specials.finditer(so_far, start)][-1:]
            return start, last[0].end() if last and so_far[last[0].end() :].isspace() else len(so_far)
        # The template writes the last turn of a chat differently, as those do that drop earlier reasoning.
        content = messages[turn].get("content", "").rpartition("</think>")[2].strip()
        if (found := text.find(content, start)) < 0:
            raise ValueError(
                f"the chat template rewrites message {turn + 1}; mark answers in it with {{% generation %}}"
            )
        end = self._specials.search(text, found + len(content))
        return start, end.end() if end else found + len(content)
