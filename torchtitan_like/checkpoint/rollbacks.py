"""`rollbacks.json`: the batches that a run has decided to skip. They join `data.skip_steps` in every later launch."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.store import Location

FILE_NAME = "rollbacks.json"


class Rollback(BaseModel):
    model_config = ConfigDict(extra="forbid")
    at_step: PositiveInt
    why: str
    first_step: PositiveInt
    """The first that gets another batch."""
    batches: list[PositiveInt]
    inherited: bool = False
    """From the run that this one branches from."""


class Rollbacks(BaseModel):
    model_config = ConfigDict(extra="forbid")
    version: Literal[1] = 1
    rollbacks: list[Rollback] = []

    @classmethod
    def of(cls, config: JobConfig) -> Self:
        """Read the run's rollbacks. A branch inherits its parent's until it has some of its own."""
        settings = config.checkpoint
        root = catalog.checkpoint_root(config.job.dump_folder, settings.folder)
        record, is_branch = cls.read(root), settings.initial_load_path and not settings.initial_load_model_only
        if not record.rollbacks and is_branch and not catalog.step_folders(root):
            parent = Location.at(settings.initial_load_path or "")
            record = cls.read(catalog.locate(str(settings.initial_load_path))[0]) if parent.names() else record
            for rollback in record.rollbacks:
                rollback.inherited = True
        return record

    @classmethod
    def read(cls, root: Location) -> Self:
        if FILE_NAME not in root.names():
            return cls()
        file = root / FILE_NAME
        try:
            return cls.model_validate_json(file.read().removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise ConfigError(
                f"{file} is not what the run wrote ({where}: {fault['msg']}); mend or remove it"
            ) from None

    def write(self, root: Location) -> None:
        (root / FILE_NAME).write(self.model_dump_json().encode() + b"\n")

    @property
    def made(self) -> int:
        return sum(not rollback.inherited for rollback in self.rollbacks)

    @property
    def batches(self) -> set[int]:
        return {batch for rollback in self.rollbacks for batch in rollback.batches}

    def apply(self, config: JobConfig) -> bool:
        """Add the batches to `data.skip_steps`, and tell whether any was new.

        This is the only change to a config after `resolve`.
        """
        if new := self.batches - set(config.data.skip_steps):
            config.data.skip_steps = sorted({*config.data.skip_steps, *new})
        return bool(new)

    def undoes(self, run: SavedState) -> bool:
        """Tell whether a saved state has trained on batches that were skipped afterwards."""
        skipped = set(run.setting("data", "skip_steps") or ())
        return any(run.step >= each.first_step and not skipped.issuperset(each.batches) for each in self.rollbacks)
