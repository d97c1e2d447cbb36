"""What a run keeps of the model that it started from, so that its export has all that training has no use for.

Beside the checkpoints lie `imported.json`, and the folder `imported` with files and tensors as they came.
"""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.names import CONFIG, GENERATION_CONFIG, text_part
from torchtitan_like.runtime.store import Location

ORIGIN_FILE, IMPORTED_FOLDER = "imported.json", "imported"
VERSION = 1
LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
TokenizerRelation = Literal["same", "extended", "other"]
"""How a tokenizer relates to that of some weights. An `extended` one has their ids, and other markers or settings."""


class ModelOrigin(BaseModel):
    """The contents of `imported.json`. The defaults stand for a run from scratch, and for a field that is absent."""

    model_config = ConfigDict(populate_by_name=True)

    version: int = VERSION
    config: dict[str, Any] = Field(default={}, validation_alias=CONFIG, serialization_alias=CONFIG)
    generation: dict[str, Any] = Field(
        default={}, validation_alias=GENERATION_CONFIG, serialization_alias=GENERATION_CONFIG
    )
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    """The dtype and the shape of each stored tensor."""
    carried: list[str] = []
    """Those that the run has no place for, which are in the folder."""
    files: list[str] = []
    """The other files in the folder: the tokenizer's if it is the `same`, and those of image and audio inputs."""
    tokenizer: TokenizerRelation | None = None
    token_ids: dict[str, int | None] = {}
    """`bos`, `eos` and `pad` of the model's own tokenizer."""
    trained_length: int = 0
    """The longest sequence of the runs before this one."""
    has_answers: bool = False
    """Whether a run has trained on chats, so that generation should stop where they do."""

    @property
    def length(self) -> int:
        """The context that the weights came with."""
        limits = (text_part(self.config).get(key) for key in LENGTH_KEYS)
        return max(self.trained_length, next((limit for limit in limits if type(limit) is int), 0))

    def write(self, checkpoints: Location) -> None:
        (checkpoints / ORIGIN_FILE).write(json.dumps(self.model_dump(by_alias=True)).encode())


def read_origin(checkpoints: Location) -> ModelOrigin:
    file = checkpoints / ORIGIN_FILE
    try:
        fields = json.loads(file.read()) if file.size() else {}
        if fields.get("version", VERSION) == VERSION:
            return ModelOrigin.model_validate(fields)
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"{file} is damaged ({error!s:.200}); remove it to export without it") from None
    raise ConfigError(f"{file} has version {fields['version']}, and this release reads {VERSION}; upgrade it")


def copy_origin(source: Location, target: Location) -> None:
    """Copy those files from one run's checkpoint folder to another's."""
    for name in (source / IMPORTED_FOLDER).names():
        (source / IMPORTED_FOLDER / name).copy(target / IMPORTED_FOLDER / name)
    if (source / ORIGIN_FILE).size():
        (target / ORIGIN_FILE).write((source / ORIGIN_FILE).read())
