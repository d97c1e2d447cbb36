"""`tokenizer/`: the run's own copy of its tokenizer, with the checksums that show whether it has changed since."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.store import Location

CHECKSUMS = "checksums.json"


class Checksums(BaseModel):
    version: Literal[1] = 1
    sha256: dict[str, str] = {}


def write(tokenizer: Any, target: Location) -> None:
    checksums = Checksums()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        for file in filter(Path.is_file, Path(folder).iterdir()):
            (target / file.name).write(content := file.read_bytes())
            checksums.sha256[file.name] = hashlib.sha256(content).hexdigest()
    (target / CHECKSUMS).write(checksums.model_dump_json().encode())


def verify(source: Location) -> None:
    """Refuse a copy that is damaged, which could give the weights other tokens. One without checksums is trusted."""
    names = source.names()
    if CHECKSUMS not in names:
        return
    fix = f"restore it; or, if you changed it on purpose, delete {source / CHECKSUMS}"
    try:
        checksums = Checksums.model_validate_json((source / CHECKSUMS).read())
    except ValidationError:
        raise ConfigError(f"{source / CHECKSUMS} is damaged, or from a later release; {fix}") from None
    for name, wanted in checksums.sha256.items():
        if name not in names or hashlib.sha256((source / name).read()).hexdigest() != wanted:
            raise ConfigError(f"{source / name} is missing, or is not the file that the run saved; {fix}")
