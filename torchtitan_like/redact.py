"""`redact`: the one function that takes secrets out of what a run stores, prints or uploads.

A checkpoint's config and a snapshot's code pass through it and must still work. So a value counts as a secret only by
its name, by its form, or because a secret variable of the environment holds it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal, TypeVar, cast

Value = TypeVar("Value")
Context = Literal["setting", "text", "code"]
"""Where a named value stands. Each needs more evidence than the one before, since hiding the wrong one costs more."""

HIDDEN = "***"
CREDENTIAL_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".pgpass", ".git-credentials", ".s3cfg"),
    *("*.pem", "*.p12", "*.key", "id_rsa*", "id_ecdsa*", "id_ed25519*", "credentials", "credentials.json"),
    *("huggingface/token", "hf_token", "hf_token.txt", "token.txt", "*api_key", "*api_key.txt", ".*_key", ".*_token"),
    *(".secrets", "secrets.toml", "secrets.json", "secrets.yaml", "secrets.yml"),
)
CREDENTIAL_FOLDERS = (".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", "gcloud")

_SECRET_WORD = (
    r"secret|passw(or)?d|passphrase|credential|authorization|webhook(_url)?|^(pwd|pass|auth|bearer|dsn|cookie)$"
    r"|(api|access|secret|private|account|auth|license|signing|subscription|encryption|wandb)_?key"
    r"|(api|access|auth|bearer|refresh|session|hf|hub|github|slack|bot)_?token(?!iz)"
)
_ENDS_IN_A_SECRET_WORD = re.compile(rf"({_SECRET_WORD})s?(_\d+)?$")
_HAS_A_SECRET_WORD = re.compile(_SECRET_WORD)
_MAY_BE_A_SECRET = re.compile(r"(^|_)(token|key|pass|pwd)s?(_\d+)?$")
_IS_NO_SECRET = re.compile(
    r"_(file|path|dir|folder|env|var|variable|name|id)$"
    r"|(bos|eos|eot|pad|unk|mask|sep|cls|start|end|stop|special|image|audio|video)_token"
)
_TABLE_OF_SECRETS = re.compile(r"secrets?|credentials?|auth")

_URL_LOGIN = re.compile(r"(?<=://)[^\s/:{\"']*:[^\s/{$\"'][^\s/\"']*(?=@)")
_WEB_USER = re.compile(r"(https?://)[^\s/{$\"']+(?=@)")
_URL_QUERY = re.compile(
    r"([?&][\w-]{0,40}(?:token|key|secret|password|sig|signature|credential)=)[^\s&\"'{$][^\s&\"']*", re.IGNORECASE
)
_KNOWN_FORMS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[opsu]_[A-Za-z0-9]{30,}|(github_pat_|glpat-|xox[abp]-)[\w-]{20,}|(sk-|AIza)[\w-]{32,}"
    r"|A[KS]IA[A-Z0-9]{16})\b|(?<=Bearer )[\w.~+/=-]{12,}|(?<=wandb login )\w{30,}"
    r"|((?<=hooks\.slack\.com/services/)|(?<=\.com/api/webhooks/))[\w/-]+|(?<=api\.telegram\.org/bot)\d+:[\w-]+"
    r"|-{5}BEGIN [A-Z ]*PRIVATE KEY-{5}[^\"']{4,8000}?-{5}END [A-Z ]*PRIVATE KEY-{5}"
)
# The value is only looked ahead at, because it may hold further pairs, as a connection string does.
_PAIR = re.compile(
    r"""(?<![\w./-]) (?P<name> (?P<flag>--)? [\w.-]{3,80}+ ) ["']? \]? (?: :[ ]?str )?
    (?P<sign> [ \t\xa0]*[:=][ \t\xa0]* | (?(flag)[ ]|(?!)) )
    (?= \[? (?P<quote>["']) (?P<quoted>[^\n"'{}$]{4,2000}+) (?P=quote)
      | (?P<bare>[^\s"'`()\[\]{}$,;&]{4,2000}+) (?![(\[]) (?P<ends_line>[ \t]*(?:[ ]\#|\r|$))? )""",
    re.VERBOSE | re.MULTILINE,
)


def redact(value: Value, name: str = "", is_code: bool = False) -> Value:
    """A copy of text, or of nested tables and lists, with `***` for each secret. `name` is the value's own key."""
    found: Any = value
    table_of_secrets = next((level for level in name.split(".") if _TABLE_OF_SECRETS.fullmatch(_plain(level))), "")
    name = table_of_secrets or name
    if isinstance(value, Mapping):  # A sweep's `choices` are values of the key above them.
        found = {key: redact(x, name if table_of_secrets or key == "choices" else str(key)) for key, x in value.items()}
    elif isinstance(value, list | tuple):
        found = [redact(item, name) for item in value]
    elif isinstance(value, str):
        found = HIDDEN if value and _is_secret(name, value, "setting") else _in_text(value, is_code)
    elif type(value) is int and "passw" in name.lower():
        found = HIDDEN
    return cast(Value, found)


def with_secrets(stored: Any, live: Any) -> Any:
    """Undo `redact` on nested tables: a hidden value becomes the one at its place in `live`, if the rest matches."""
    if isinstance(stored, Mapping) and isinstance(live, Mapping):
        return {key: with_secrets(item, live.get(key)) for key, item in stored.items()}
    if isinstance(stored, list) and isinstance(live, list) and len(stored) == len(live):
        return list(map(with_secrets, stored, live))
    if isinstance(stored, str) and HIDDEN in stored and isinstance(live, str | int):
        pattern = ".+".join(map(re.escape, stored.split(HIDDEN)))
        return live if re.fullmatch(pattern, str(live), re.DOTALL) else stored
    return stored


def redact_command(arguments: Sequence[str]) -> list[str]:
    """`redact` for a command line, in which a flag names the value after it."""
    shown, name = [], ""
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, value = argument.partition("=")
            name = flag.removeprefix("--")
            shown.append(flag + equals + redact(value, name))
        else:
            shown.append(redact(argument, name))
    return shown


def holds_credentials(path: PurePath) -> bool:
    """By its name. Such a file is left out as a whole."""
    return any(map(path.match, CREDENTIAL_FILES)) or not set(path.parts).isdisjoint(CREDENTIAL_FOLDERS)


def _plain(name: str) -> str:
    """`api_key` for `plugins.notify.apiKey` and for `--API-KEY`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2].lstrip("-")).lower()


def _is_secret(name: str, value: str, context: Context) -> bool:
    """`token` and `key` most often name a word of text or a weight, so their values must also look generated."""
    name = _plain(name)
    if _IS_NO_SECRET.search(name) or re.fullmatch(r"<.*>|\[.*\]", value):
        return False
    if _ENDS_IN_A_SECRET_WORD.search(name):
        return True
    has_secret_word = _HAS_A_SECRET_WORD.search(name)
    if not (has_secret_word or _MAY_BE_A_SECRET.search(name)):
        return False
    is_token = name == "token" or (name.endswith("token") and len(value) >= 8)
    if context == "setting" and (has_secret_word or is_token):
        return True
    if not re.fullmatch(r"[\w+=-]+", value) or re.fullmatch(r"[a-z\d]{,12}(_[a-z\d]{,12})+", value):
        return False
    shortest, fewest_digits = (12, 3) if context == "code" else (8, 1)
    digits, letters = sum(map(str.isdigit, value)), sum(map(str.isalpha, value))
    return len(value) >= shortest and digits >= fewest_digits and letters >= 3


def _in_text(text: str, is_code: bool) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and value in text and _is_secret(name, value, "setting"):
            is_ordinary = re.fullmatch(r"[a-z]{,15}|\d+|/.*/.*", value)  # It would match other text.
            text = text if is_ordinary else text.replace(value, HIDDEN)
    text = _WEB_USER.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))
    text = _KNOWN_FORMS.sub(HIDDEN, _URL_QUERY.sub(rf"\1{HIDDEN}", text))
    pieces, done = [], 0
    for pair in _PAIR.finditer(text):
        start, end = pair.span("quoted" if pair["quoted"] else "bare")
        if start >= done and _gives_secret(pair, is_code):
            pieces += [text[done:start], HIDDEN]
            done = end
    return "".join(pieces) + text[done:]


def _gives_secret(pair: re.Match[str], is_code: bool) -> bool:
    name, value = pair["name"], pair["quoted"] or pair["bare"]
    if is_code:  # What has no quotes there is an expression.
        is_message_or_variable = " " in value or re.fullmatch(r"[A-Z]+(_[A-Z]+)+", value)
        return bool(pair["quoted"]) and not is_message_or_variable and _is_secret(name, value, "code")
    is_variable = name.isupper() and pair["sign"] == "="
    if pair["bare"] and not is_variable:  # It may be prose, a number, or a patch of code.
        is_constant = re.fullmatch(r"[\d.e+-]+|None|null|[Tt]rue|[Ff]alse", value)
        is_name = "=" in pair["sign"] and (value == name or re.fullmatch(r"[A-Za-z]*([_.][A-Za-z]+)+", value))
        is_prose = re.fullmatch(r"[A-Za-z_.]+", value) and pair["sign"] != "=" and pair["ends_line"] is None
        if is_constant or is_name or is_prose:
            return False
    return _is_secret(name, value, "setting" if is_variable else "text")
