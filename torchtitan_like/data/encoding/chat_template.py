"""Rendering a Hugging Face chat template, and finding what the assistant says in the result."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn

from torchtitan_like.data.encoding.tokenizer import templates_of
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

_MARK, _QUESTION = "Zq0qZ", {"role": "user", "content": "Why?"}
_RESULT = {"role": "tool", "content": "4", "tool_call_id": "123456789"}


def _calling(arguments: Any, count: int) -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": _MARK, "arguments": arguments}}
    return {"content": None if arguments else "", "tool_calls": [call] * count}


def with_defaults(template: str, variables: Mapping[str, Any]) -> str:
    """Write default values into a template, so that whoever renders it later has them."""
    values = {name: json.dumps(value, ensure_ascii=False, default=str) for name, value in variables.items()}
    lines = "".join(f"{{% if {n} is not defined %}}{{% set {n} = {v} %}}{{% endif %}}\n" for n, v in values.items())
    return lines + template.removeprefix(lines)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would escape HTML.


class TemplateInput(NamedTuple):
    """What a template is given."""

    messages: list[Message]
    tools: Any
    variables: Any


class ChatTemplate:
    """A template comes with a downloaded tokenizer, so it runs in Jinja's sandbox."""

    def __init__(
        self, settings: Mapping[str, Any], specials: re.Pattern[str], name: str = "default", today: date | None = None
    ) -> None:
        import jinja2.sandbox

        by_name = templates_of(settings)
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
        sandbox.globals.update(raise_exception=_refuse, strftime_now=(today or date.today()).strftime)
        # `transformers` adds the block {% generation %}, with which a template marks the assistant's part itself.
        source, self._marks = re.subn(r"({%[-+]?\s*)generation\b", r"\1filter generated", source)
        self._source = re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endfilter", source)
        try:
            self._template = sandbox.from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template, line {error.lineno}: {error.message}") from None
        tokens = {key: value for key, value in settings.items() if key.endswith("_token") and value}
        self._tokens = {key: value["content"] if isinstance(value, dict) else value for key, value in tokens.items()}
        self._specials = specials
        self.turn_ends: re.Pattern[str] | None = None
        """Where set, an answer is looked for up to one of these, and not up to any special token."""

    @cached_property
    def variables(self) -> set[str]:
        """The names that it reads."""
        from jinja2.nodes import Name

        return {node.name for node in self._template.environment.parse(self._source).find_all(Name)}

    def render(
        self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False, variables: Any = None
    ) -> str:
        return self._marked(messages, tools, add_generation_prompt, variables).replace(_OPEN, "").replace(_CLOSE, "")

    def _marked(self, messages: list[Message], tools: Any, add_generation_prompt: bool, variables: Any) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render({"documents": None, **self._tokens, **(variables or {}), **given})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the chat template refuses it ({error})") from None

    def answer_ends(self, tokens: re.Pattern[str]) -> tuple[set[str], set[str]]:
        """Return the tokens with which the template ends the assistant's turns, and those that end only a thought."""

        def after_mark(answer: Message, *later: Message) -> list[str]:
            return tokens.findall(self._after_mark(answer, *later) or "")

        calls = (after_mark(_calling(arguments, count)) for count in (2, 1) for arguments in (dict[str, Any](), "{}"))
        ends = after_mark({"content": _MARK})[:1] + after_mark({"content": _MARK}, _QUESTION)[:1]
        thought = after_mark({"reasoning_content": _MARK, "thinking": _MARK, "content": _OTHER})
        return {*ends, *next(filter(None, calls), [])[-1:]}, set(thought)

    def _after_mark(self, answer: Message, *later: Message) -> str | None:
        """Render a trial answer that holds `_MARK`, and return what the template writes after that."""
        with suppress(ValueError):
            _, found, rest = self.render([_QUESTION, {"role": "assistant", **answer}, *later]).rpartition(_MARK)
            return rest.partition(_OTHER)[0] if found else None
        return None

    @cached_property
    def openers(self) -> dict[bool, str]:
        """The token that opens the turn after an answer, by whether the answer calls a tool.

        It is empty except for templates such as GLM's, whose answers have no other end.
        """
        found = {}
        for calls, answer, later in ((False, {"content": _MARK}, _QUESTION), (True, _calling({}, 1), _RESULT)):
            alone, followed = self._after_mark(answer), self._after_mark(answer, later) or ""
            if alone is None or not self.turn_ends or self.turn_ends.search(alone) or not followed.startswith(alone):
                break
            if opener := self._specials.match(followed, len(alone)):
                found[calls] = opener[0]
        return found

    def with_answers(
        self, messages: list[Message], tools: Any, first: int = 0, variables: Any = None, but: Collection[int] = ()
    ) -> tuple[str, Spans]:
        """Render a chat, and return its text and the spans of the assistant's turns.

        The spans leave out the messages before `first`, and those in `but`.
        """
        marked = self._marked(messages, tools, False, variables)
        text, chat = marked.replace(_OPEN, "").replace(_CLOSE, ""), TemplateInput(messages, tools, variables)
        turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
        if not self._marks:
            answers = {turn: self._answer(text, chat, turn) for turn in turns if turn not in but}
            spans = [self._up_to_stop(text, chat, turn, *span) for turn, span in answers.items()]
            for place, turn in enumerate(answers):
                opener, (start, end) = self.openers.get(bool(messages[turn].get("tool_calls")), ""), spans[place]
                if turn == len(messages) - 1 and end == len(text):  # As TRL's template for training does.
                    text += opener
                spans[place] = start, end + len(opener) if text.startswith(opener, end) else end
            return text, spans
        marks = re.finditer(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", marked)
        spans = [(mark.start() - 2 * done, mark.end() - 2 * done - 2) for done, mark in enumerate(marks)]
        hidden = [(0, self._answer_start(text, chat, first))] if first else []
        for turn in (turn for turn in turns if turn in but):
            until = self._answer_start(text, chat, turn + 1) if turn + 1 < len(messages) else len(text)
            hidden.append((self._answer_start(text, chat, turn), until))
        return text, [span for span in spans if not any(start < span[1] <= end for start, end in hidden)]

    def _answer_start(self, text: str, chat: TemplateInput, turn: int) -> int:
        """Return where in the text an answer starts, which is where generating it would."""
        messages, tools, variables = chat
        if turn == 0:
            return max(0, text.find((messages[0].get("content") or "").strip()))
        prompt = self.render(messages[:turn], tools, True, variables)
        if text.startswith(prompt):
            return len(prompt)
        # The template writes the end of a chat differently: Mistral's its last question, and gpt-oss's the reasoning
        # of a call. The answer starts no later than where another would first make a difference.
        latest = self._first_difference(text, chat, turn, {"role": messages[turn]["role"], "content": _OTHER})
        header = self._header(chat, turn, prompt)
        _, found, between = text[:latest].rpartition(header) if header.strip() else ("", "", "")
        earlier = (messages[turn - 1].get("content") or "").strip()
        is_of_earlier_turn = (earlier and earlier in between) or (self.turn_ends and self.turn_ends.search(between))
        return latest - len(between) if found and not is_of_earlier_turn else latest

    def _header(self, chat: TemplateInput, turn: int, prompt: str) -> str:
        """Return what the generation prompt adds to the messages before a turn."""
        bare = self.render(chat.messages[:turn], chat.tools, False, chat.variables)
        return prompt.removeprefix(bare) if prompt.startswith(bare) else ""

    def _first_difference(self, text: str, chat: TemplateInput, turn: int, other: Message) -> int:
        messages = [*chat.messages[:turn], other, *chat.messages[turn + 1 :]]
        return len(commonprefix([self.render(messages, chat.tools, False, chat.variables), text]))  # noqa: RUF071

    def _up_to_stop(self, text: str, chat: TemplateInput, turn: int, start: int, end: int) -> tuple[int, int]:
        """Some templates write more after an answer's stop token, such as a tool's result or the next header.

        Others, as GLM's, end an answer with the token that starts the next turn.
        """
        first = self.turn_ends.search(text, start) if self.turn_ends else None
        if not (self.turn_ends and first) or first.end() == end or first.start() > end:
            return start, end
        other = dict(chat.messages[turn])
        if calls := other.get("tool_calls"):
            function = {**calls[-1].get("function", calls[-1]), "name": _OTHER}
            last = calls[-1] | {"function": function} if "function" in calls[-1] else function
            other["tool_calls"] = [*calls[:-1], last]
        else:
            other["content"] = (other.get("content") or "").rstrip() + _OTHER
        with suppress(ValueError):
            stop = self.turn_ends.search(text, max(start, self._first_difference(text, chat, turn, other)))
            if stop and (stop.start() == end or self._specials.sub("", text[stop.end() : end]).strip()):
                return start, stop.end()
        return start, end

    def _answer(self, text: str, chat: TemplateInput, turn: int) -> tuple[int, int]:
        """Return an answer's span. It includes the token that ends the turn, which the model must learn."""
        messages, tools, variables = chat
        start, so_far = self._answer_start(text, chat, turn), self.render(messages[: turn + 1], tools, False, variables)
        if text.startswith(so_far):
            last = [*self._specials.finditer(so_far, start)][-1:]
            return start, last[0].end() if last and so_far[last[0].end() :].isspace() else len(so_far)
        # The template writes the last turn of a chat differently, as those do that drop earlier reasoning.
        content = (messages[turn].get("content") or "").rpartition("</think>")[2].strip()
        if (found := text.find(content, start)) < 0:
            if not (self.turn_ends and messages[turn].get("tool_calls")):  # Some drop the text beside a call.
                raise ValueError(
                    f"the chat template rewrites message {turn + 1}; mark answers in it with {{% generation %}}"
                )
            found, content = start, ""
        end = (self.turn_ends or self._specials).search(text, found + len(content))
        return start, end.end() if end else found + len(content)
