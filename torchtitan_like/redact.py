"""`redact`: the one function that takes secrets out of what a run stores, prints or uploads.

A checkpoint's config and a snapshot's code pass through it and must still work. So a value counts as a secret only by
its name, by its form, or because a secret variable of the environment holds it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar, cast

Value = TypeVar("Value")
HIDDEN = "***"
CREDENTIAL_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".pgpass", ".git-credentials", ".s3cfg"),
    *("*.pem", "*.p12", "id_rsa*", "id_ecdsa*", "id_ed25519*", "credentials", "credentials.json", "huggingface/token"),
)
CREDENTIAL_FOLDERS = (".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", "gcloud")

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|webhook|apikey|^(pwd|pass|auth|dsn|cookie)$"
    r"|(api|access|private|account|auth|license|signing|subscription|encryption|wandb)_key"
    r"|(api|access|auth|bearer|refresh|session|hf|hub|github|slack|bot)_token"
)
_MAYBE_SECRET_NAME = re.compile(r"(^|_)(token|key)(_\d+)?$")
_NAMES_A_PLACE = re.compile(r"_(file|path|dir|folder|env|var|variable|name|id)$")
_NAMES_A_SPECIAL_TOKEN = re.compile(
    r"(bos|eos|eot|pad|unk|mask|sep|cls|start|end|stop|special|image|audio|video)_token"
)
_TABLE_OF_SECRETS = re.compile(r"secrets?|credentials?|auth")

_URL_LOGIN = re.compile(r"(?<=://)[^\s/:{\"']*:[^\s/{$\"'][^\s/\"']*(?=@)")
_WEB_USER = re.compile(r"(https?://)[^\s/{$\"']+(?=@)")
_URL_QUERY = re.compile(
    r"([?&][\w-]{0,40}(?:token|key|secret|password|sig|signature|credential)=)[^\s&\"'{$][^\s&\"']*", re.IGNORECASE
)
_KNOWN_FORMS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[opsu]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|sk-[\w-]{32,}|xox[abp]-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16})\b|(?<=Bearer )[\w.~+/=-]{12,}|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|-{5}BEGIN [A-Z ]*PRIVATE KEY-{5}[^\"']{40,8000}?-{5}END [A-Z ]*PRIVATE KEY-{5}"
)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{3,80})"
_QUOTED = re.compile(_NAME + r"""["']?\]?(?:: ?str)?[ \t]*[:=][ \t]*(["'])(?P<value>[^\s"'{}$]{4,})\2""")
# As in a .env, YAML or INI file, a shell script, or a patch of one.
_BARE = re.compile(
    r"^[-+ \t]*(?:export )?"
    + _NAME
    + r"(?P<sign>[ \t]*[:=][ \t]*)(?P<value>[^\s\"'()\[\]{}$,]{4,})[ \t]*(?: #.*)?\r?$",
    re.MULTILINE,
)


def redact(value: Value, name: str = "") -> Value:
    """A copy of text, or of nested tables and lists, with `***` for each secret. `name` is the value's own key."""
    found: Any = value
    if isinstance(value, Mapping):
        holds_secrets = _TABLE_OF_SECRETS.fullmatch(_plain(name))
        found = {key: redact(item, name if holds_secrets else str(key)) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        found = [redact(item, name) for item in value]
    elif isinstance(value, str):
        found = HIDDEN if value and _is_secret(name, value, is_setting=True) else _in_text(value)
    elif type(value) is int and "passw" in name.lower():
        found = HIDDEN
    return cast(Value, found)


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
    """`api_key` for `plugins.notify.apiKey` and for `API-KEY`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2]).lower()


def _is_secret(name: str, value: str, is_setting: bool) -> bool:
    """In source code `token` is most often a word of text, so there its value must also look random."""
    name = _plain(name)
    if _NAMES_A_PLACE.search(name) or re.fullmatch(r"<.*>|\[.*\]", value):
        return False
    if _SECRET_NAME.search(name):
        return True
    if not _MAYBE_SECRET_NAME.search(name) or _NAMES_A_SPECIAL_TOKEN.search(name):
        return False
    looks_random = bool(re.fullmatch(r"(?=.*\d.*\d.*\d)(?=.*[A-Za-z])[\w+=-]{12,}", value))
    return looks_random or (is_setting and "token" in name)


def _in_text(text: str) -> str:
    for name, value in os.environ.items():
        is_ordinary = len(value) < 8 or re.fullmatch(r"[a-z]{,15}|\d+|/.*/.*", value)  # It would match other text.
        if not is_ordinary and value in text and _is_secret(name, value, is_setting=True):
            text = text.replace(value, HIDDEN)
    text = _WEB_USER.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))
    text = _KNOWN_FORMS.sub(HIDDEN, _URL_QUERY.sub(rf"\1{HIDDEN}", text))
    return _BARE.sub(_hide_bare, _QUOTED.sub(_hide_quoted, text))


def _hide_quoted(found: re.Match[str]) -> str:
    return _hidden(found) if _is_secret(found["name"], found["value"], is_setting=False) else found[0]


def _hide_bare(found: re.Match[str]) -> str:
    is_variable = found["name"].isupper() and found["sign"] == "="
    is_python = re.fullmatch(r"[A-Za-z_][a-z_.]*|[A-Za-z_]\w*(\.\w+)+|[A-Z_]+|\d{,7}", found["value"])
    is_plain_word = (
        ":" in found["sign"] and found["value"].isalpha() and len(found["value"]) > 5 and found["value"].islower()
    )
    is_value = is_variable or is_plain_word or not is_python
    return _hidden(found) if is_value and _is_secret(found["name"], found["value"], is_variable) else found[0]


def _hidden(found: re.Match[str]) -> str:
    start, end = (place - found.start() for place in found.span("value"))
    return found[0][:start] + HIDDEN + found[0][end:]
