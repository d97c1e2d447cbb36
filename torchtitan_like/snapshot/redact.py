"""Keeping secrets out of what a run records."""

import os
import re
from collections.abc import Sequence

HIDDEN = "***"
_SECRET_NAME = re.compile(r"secret|passw|credential|(?:token|apikey|[_.-]key)(?:$|[_-])", re.I)
_URL_USER = re.compile(r"(?<=://)[^\s/]+(?=@)")
_URL_QUERY = re.compile(r"([?&][\w-]{0,40}(?:token|key|secret|password|sig|signature|credential)=)[^\s&\"']+", re.I)
_SHORTEST_SECRET = 8  # Shorter values, such as `1` or `true`, would match ordinary text.


def redact(text: str) -> str:
    """`text` without URL credentials, and without the value of any environment variable named like a secret."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(HIDDEN, text))


def redact_command(arguments: Sequence[str]) -> list[str]:
    """`redact` for each argument, and also the value of any flag named like a secret."""
    shown, is_secret = [], False
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, _ = argument.partition("=")
            is_secret = bool(_SECRET_NAME.search(flag))
            shown.append(f"{flag}={HIDDEN}" if is_secret and equals else redact(argument))
        else:
            shown.append(HIDDEN if is_secret else redact(argument))
    return shown
