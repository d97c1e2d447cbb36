"""`replay`: steps of an exact run are taken again, as a branch in a temporary folder, and compared with its log."""

import copy
import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torchtitan_like import engine
from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint import catalog, changes, retention
from torchtitan_like.checkpoint.manifest import DamagedError, SavedState
from torchtitan_like.checkpoint.reader import SavedCheckpoint, open_verified
from torchtitan_like.checkpoint.rollbacks import Rollbacks
from torchtitan_like.config import config_from_dict, load_config, to_dict
from torchtitan_like.config.load import given_keys
from torchtitan_like.config.overrides import set_key, split_flags
from torchtitan_like.config.trust import TRAINING, StoredConfig, existing_cache
from torchtitan_like.console import notice
from torchtitan_like.engine.provenance import earlier_configs
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.checks import complete_launch
from torchtitan_like.launch.settings import Launch
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.metrics import records
from torchtitan_like.model.fingerprint import Fingerprint
from torchtitan_like.runtime.device import device_type
from torchtitan_like.runtime.layouts import wanted_layout
from torchtitan_like.runtime.store import Location
from torchtitan_like.step.exact import Exactness
from torchtitan_like.trainer import Trainer

_WEEKS = 10**6  # Seconds. The trainer's own watchdog ends a hang.
_OWN = ("job.dump_folder", "job.snapshot", "checkpoint.", "training.exact")
_DROPPED = (
    *(f"parallelism.data_parallel_{kind}_degree" for kind in ("replicate", "shard")),
    *(f"parallelism.pipeline_parallel_{key}" for key in ("degree", "stage_layers")),
    *(f"job.snapshot{suffix}" for suffix in ("", "_root", "_folder", "_id")),
    *("training.max_minutes", "faults.max_rollbacks", "faults.audit_every", "profiling", "metrics.enable_wandb"),
)
_AUTOMATIC = ("training.mixed_precision_param", "compile.enable")
_ROUNDING = (
    *("training.local_batch_size", "compile.enable"),
    *(f"parallelism.{axis}_parallel_degree" for axis in ("tensor", "context", "expert")),
)


class Replayed(NamedTuple):
    start: int
    """The step of the checkpoint, or 0."""
    matched: int
    """The last logged step that was the same, or `start`."""
    step: int
    """The last step that was compared."""
    differences: dict[str, tuple[Any, Any]]
    """At that step: each figure that differs, as logged and as replayed."""
    changed: list[str]
    """What the bits depend on, and is not as it was in the run."""


def replay(
    run: str, step: int, nproc: int | None = None, imports: Sequence[str] | None = None, overrides: Sequence[str] = ()
) -> Replayed:
    """Up to the first logged step from `step` on, or the first that differs. `overrides` are flags, as for `train`."""
    folder, given = Location.at(run), dict(split_flags(overrides))
    for key in (key for key in given if key.startswith(_OWN)):
        raise ConfigError(f"replay sets {key} itself; leave it out")
    logged = _logged(folder, step)
    root, last = catalog.locate(run)[0], max(logged)
    saved, ended = list(retention.saved_states(root)), _ended_launches(folder, root)
    later = sorted((each for each in (*dict(saved).values(), *ended) if each.step >= step), key=lambda each: each.step)
    then = _launch_of(folder, later, step, last)
    start = _newest_good([at for at, each in saved if each.step < step and not each.weights_only])
    conditions = (then if then.callbacks or not start else start.run).callbacks.get(Exactness.name, {})

    with tempfile.TemporaryDirectory(prefix="replay-") as temporary:
        raw = _branch(then, start, conditions, temporary)
        StoredConfig(raw, [folder.path], given_keys(given), imports).check(TRAINING)
        if imports is not None:
            raw["job"]["imports"] = list(imports)
        set_key(raw, "data.cache_folder", existing_cache(then.setting("data", "cache_folder")))
        config = load_config(raw, overrides)
        nproc = nproc or wanted_layout(config.parallelism).world_size
        complete_launch(Launch(nproc=nproc), config)
        if then.setting("job", "snapshot"):
            notice("The replay runs today's code, not the run's snapshot.")
        notice(f"Replaying {folder} from step {start.step + 1 if start else 1} to step {last}.")
        task = to_dict(config), _Comparer(step, logged, conditions)
        if nproc == 1:
            found = _compare(*task)
        else:
            found = run_ranks(nproc, _compare, *task, device=device_type(config.training.device), timeout=_WEEKS)[0]
    for earlier in (each for each in ended if found.differences and found.matched < each.step < last):
        if changed := _changes(earlier, then):
            raise ConfigError(
                f"--step {step} cannot be replayed: the run changed its settings after step {earlier.step} "
                f"({changed[0]}), and has kept no checkpoint from there up to that step; give another step"
            )
    return found


def _ended_launches(folder: Location, root: Location) -> list[SavedState]:
    """Newest first. They tell the settings of steps whose checkpoints are gone."""
    configs, rolled_back = earlier_configs(folder.path), Rollbacks.read(root).batches
    if rolled_back:
        for raw in configs.values():
            set_key(raw, "data.skip_steps", sorted({*raw.get("data", {}).get("skip_steps", ()), *rolled_back}))
    return [SavedState(step=step, config=raw) for step, raw in configs.items()]


def _changes(old: SavedState, new: SavedState) -> list[str]:
    """A rollback's skips leave the steps before them as they were."""
    rounding = [key for key in _ROUNDING if old.setting(*key.split(".")) != new.setting(*key.split("."))]
    return [text for text in changes.changed_settings(old, new) if not text.startswith("data.skip_steps ")] + rounding


def _newest_good(locations: list[Location]) -> SavedCheckpoint | None:
    for location in locations:
        try:
            return open_verified(location)
        except DamagedError as error:
            notice(f"{location} is damaged: {error}")
    return None


def _logged(folder: Location, step: int) -> dict[int, records.Record]:
    """The records with a fingerprint, as far as the first from `step` on."""
    if not folder.is_local or not ((folder / records.FILE_NAME).size() and catalog.stored_config(folder)):
        raise ConfigError(f"{folder} lacks {records.FILE_NAME} or {catalog.RUN_CONFIG}; give a run's local dump folder")
    found = {}
    for record in (each for each in records.each_record(folder.path) if "fingerprint" in each):
        found[record["step"]] = record
        if record["step"] >= step:
            return found
    raise ConfigError(
        f"--step {step}: the last step with a fingerprint in {folder / records.FILE_NAME} is {max(found)}"
        if found
        else f"{folder / records.FILE_NAME} has no fingerprints, so there is nothing to compare with"
    )


def _launch_of(folder: Location, later: list[SavedState], step: int, last: int) -> SavedState:
    """The record of the launch that took step `last`. Later launches may have had other settings."""
    newest = SavedState(step=last, config=catalog.stored_config(folder))
    then = next((each for each in later if each.step >= last), newest)
    if not then.setting("training", "exact"):
        raise ConfigError(f"{folder} took step {last} without training.exact = true, so its bits cannot be replayed")
    for between in (each for each in later if each.step < last and _changes(each, then)):
        raise ConfigError(
            f"--step {step} was not logged, and the run's settings changed after step {between.step}, before the next "
            f"that was; give an earlier step, or {last}"
        )
    return then


def _branch(then: SavedState, start: SavedCheckpoint | None, conditions: dict[str, Any], folder: str) -> dict[str, Any]:
    """The launch's config on the fewest ranks, with what it left to its machine as that decided it."""
    raw = copy.deepcopy(then.config)
    stored = raw.get("checkpoint", {})
    loading = {key: value for key, value in stored.items() if key.startswith(("initial_load", "exclude"))}
    if start:
        root, done = stored.get("folder", ""), start.run.setting("checkpoint", "exclude_from_loading") or ()
        loading = {
            "initial_load_path": f"{root.rstrip('/')}/{start.location.name}" if "://" in root else start.location.path,
            "initial_load_model_only": False,
            "exclude_from_loading": [part for part in stored.get("exclude_from_loading", ()) if part not in done],
        }
    decided = [key for key in _AUTOMATIC if then.setting(*key.split(".")) == "auto"]
    for key, value in {
        **dict.fromkeys(_DROPPED),
        **{key: conditions.get(key) for key in decided},
        "training.device": "cpu" if then.setting("training", "device") == "cpu" else None,
        "job.dump_folder": folder,
        "checkpoint": {"enable": False, **loading},
        "metrics.enable_tensorboard": False,
    }.items():
        set_key(raw, key, value)
    return raw


class _Compared(Exception):
    """Leaves the loop before anything judges the run, which may be replayed because it went wrong."""


class _Comparer(Callback):
    def __init__(self, step: int, logged: dict[int, records.Record], conditions: dict[str, Any]) -> None:
        self.step, self.logged, self.conditions = step, logged, conditions
        self.outcome: Replayed | None = None

    def on_train_start(self, trainer: TrainState) -> None:
        if trainer.step >= self.step:
            raise ConfigError(f"--step {self.step}: the run branches from step {trainer.step}; replay its parent")
        self.start = self.matched = trainer.step
        self.fingerprint = Fingerprint(trainer.model_parts, trainer.blueprint, trainer.parallel_dims)
        self.exactness = next(each for each in trainer.callbacks if isinstance(each, Exactness))

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if (record := self.logged.get(trainer.step)) is None:
            return
        figures = {"loss": float(result.loss), **result.logged_terms(), "grad_norm": float(result.grad_norm)}
        ours = json.loads(records.as_line(figures | {"fingerprint": self.fingerprint()}))  # As the log would have them.
        differences = {key: (record.get(key), ours[key]) for key in (*figures, "fingerprint")}
        differences = {key: pair for key, pair in differences.items() if pair[0] != pair[1]}
        self.matched = self.matched if differences else trainer.step
        if differences or trainer.step == max(self.logged):
            changed = self.exactness.changes_since(self.conditions)
            self.outcome = Replayed(self.start, self.matched, trainer.step, differences, changed)
            raise _Compared


def _compare(raw: dict[str, Any], comparer: _Comparer) -> Replayed:
    config = config_from_dict(raw)
    trainer = Trainer(config, [comparer], replace(engine.find_spec(config), build_metrics_processor_fn=None))
    with suppress(_Compared):
        trainer.train()
    if comparer.outcome is None:
        raise RunError(f"the replay stopped at step {trainer.step}, before step {max(comparer.logged)}")
    return comparer.outcome
