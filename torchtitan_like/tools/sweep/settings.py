"""The settings of a search, and the sweep file that holds them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from torchtitan_like.config import JobConfig
from torchtitan_like.config.load import explain, merged, read_toml
from torchtitan_like.config.section import Section, UserPath
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.tools.sweep.space import FORMS, TABLE_KEYS, Space, grid_size

MAX_TRIALS = 100_000
ARM, SEED = "arm", "training.seed"


class Search(Section):
    """What `sweep` and `tune` have in common."""

    folder: UserPath
    """Holds the trials, the copy of the code and the results. A sweep file may leave it out, for outputs/ITS_NAME."""
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] | None = None
    """How many trials the study has in the end, failed and stopped ones included. Unset: the whole grid."""
    parallel: Annotated[int, Field(gt=0, le=1024)] = 1
    """Trials that run side by side on this machine."""
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    """How each trial's values are chosen."""
    seed: NonNegativeInt = 0
    """Seeds the sampler."""
    direction: Literal["minimize", "maximize"] = "minimize"
    """Which end of the metric is best. If it is left out, a sweep maximises accuracies and rewards."""
    pruner: Literal["none", "median", "halving"] = "none"
    """Stop a trial whose curve is behind the median of the finished ones, or that successive halving drops."""
    prune_after_steps: NonNegativeInt = 0
    """Stop no trial before this step."""
    prune_after_trials: NonNegativeInt = 2
    """Stop no trial before this many have completed."""
    storage: str = "journal"
    """`journal` or `sqlite`, both in the folder, or an Optuna storage URL that several machines share."""
    name: str | None = None
    """The study's name in that storage. Unset: the folder's name."""
    devices: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """The GPUs to deal out to trials, counted among the visible ones. Unset: all of those."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.storage not in ("journal", "sqlite") and "://" not in self.storage:
            raise ValueError('storage must be "journal", "sqlite" or a URL such as postgresql://host/database')
        if "://" in self.folder:
            raise ValueError("folder must be a local path; to share a study, set storage")
        if self.pruner == "none" and self.model_fields_set & {"prune_after_steps", "prune_after_trials"}:
            raise ValueError('prune_after_steps and prune_after_trials need a pruner, such as pruner = "median"')
        return self

    def count_trials(self, space: Space) -> int:
        if not space:
            raise ConfigError(f"the space is empty; give each parameter {FORMS}")
        if self.sampler != "grid":
            if self.trials is None:
                raise ConfigError('trials is missing; say how many to run, or set sampler = "grid"')
            return self.trials
        size = grid_size(space)
        if self.trials is None and size > MAX_TRIALS:
            raise ConfigError(f"the grid has {size:,} points, and the limit is {MAX_TRIALS:,}; use a random sampler")
        if self.trials not in (None, size):
            notice(f"The grid has {size} points and trials = {self.trials}; the smaller number holds.")
        return min(size, self.trials or size)


class SweepFile(Search):
    """A search over the settings of a training run."""

    config: UserPath = "debug"
    """A config file or a shipped config's name."""
    metric: str = "val_loss"
    """The figure in metrics.jsonl whose last value ranks the trials."""
    nproc: PositiveInt = 1
    """Processes per trial; more than one run under torchrun."""
    set: dict[str, Any] = {}
    """Overrides for every trial, by dotted key."""
    space: dict[str, Any] = {}
    """The values to search, by dotted key."""
    arms: dict[str, dict[str, Any]] = {}
    """Named alternatives, each with its overrides. Every arm runs every point of the space."""
    seeds: Annotated[int, Field(gt=0, le=1000)] = 1
    """How many training seeds each setting runs with, counted up from the config's."""
    predict: dict[str, Any] | None = None
    """The overrides of a large run, whose loss is predicted from the arms. It is not started."""

    @model_validator(mode="after")
    def _check_repeats(self) -> Self:
        if self.pruner != "none" and (self.seeds > 1 or self.predict is not None):
            raise ValueError("a pruner would stop the unlucky seeds and the small sizes; remove it")
        if not self.space and self.trials is not None and (self.arms or self.seeds > 1):
            raise ValueError("trials counts the points of [space], and there is none; remove it")
        return self

    def count_trials(self, space: Space) -> int:
        return 1 if not space and (self.arms or self.seeds > 1) else super().count_trials(space)

    def overrides(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's: `[set]`, its arm's, and its own values."""
        arm = {"job.description": params[ARM], **self.arms[params[ARM]]} if ARM in params else {}
        return merged(self.set, arm, {key: value for key, value in params.items() if key != ARM})

    def housed(self, config: JobConfig, folder: Path) -> JobConfig:
        """The config as the run in one of the sweep's folders. No two runs may share a `checkpoint.folder`."""
        config.job.dump_folder, shared = str(folder), config.checkpoint.folder
        if "://" in shared or os.path.isabs(shared):
            own = folder.relative_to(Path(self.folder).resolve().parent)
            config.checkpoint.folder = f"{shared.rstrip('/')}/{own}"
        return config


Settings = TypeVar("Settings", bound=Search)


def validate(schema: type[Settings], raw: Mapping[str, Any]) -> Settings:
    known = schema.model_fields
    for key in raw:
        if key not in known:
            hint = did_you_mean(key, known) or f"; config keys go under [set], and the rest are {', '.join(known)}"
            raise ConfigError(f"{key[:200]} is not a setting of a sweep{hint}")
    try:
        return schema.model_validate(raw)
    except ValidationError as error:
        raise ConfigError(explain(schema, error)) from None


def find_sweep(source: str) -> Path:
    """The file that a path or a shipped sweep's name means."""
    shipped = {path.stem: path for path in (Path(__file__).parents[2] / "train_configs" / "sweeps").glob("*.toml")}
    path = Path(os.path.expanduser(source))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if (name := source.lower().removesuffix(".toml")) in shipped:
        return shipped[name]
    raise ConfigError(f"{source} is neither a sweep file nor a shipped sweep ({', '.join(sorted(shipped))})")


def load_sweep(source: str, settings: Mapping[str, Any] = {}, overrides: Mapping[str, Any] = {}) -> SweepFile:
    """Read a sweep file. `settings` replace its top-level keys, and `overrides` join its `[set]`."""
    path = find_sweep(source)
    try:
        sweep = validate(SweepFile, {"folder": f"outputs/{path.stem}", **read_toml(path), **settings})
        sweep.set = {**_by_dotted_key(sweep.set), **overrides}
        sweep.arms = {name: _by_dotted_key(table) for name, table in sweep.arms.items()}
        sweep.predict = sweep.predict and _by_dotted_key(sweep.predict)
        sweep.space = _by_dotted_key(sweep.space, stop_at=TABLE_KEYS)
    except ConfigError as error:
        raise ConfigError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    if not os.path.isfile(sweep.config) and os.path.isfile(path.parent / sweep.config):
        sweep.config = str(path.parent / sweep.config)
    return sweep


def _by_dotted_key(table: dict[str, Any], stop_at: tuple[str, ...] = ()) -> dict[str, Any]:
    """TOML reads `a.b = 1` as nested tables and `"a.b" = 1` as one key. Both mean the same here."""

    def leaves(prefix: str, node: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, dict) and value and not any(part in value for part in stop_at):
                yield from leaves(f"{prefix}{key.strip()}.", value)
            else:
                yield prefix + key.strip(), value

    flat: dict[str, Any] = {}
    for key, value in leaves("", table):
        if key in flat:
            raise ConfigError(f"{key} is given twice")
        flat[key] = value
    return flat
