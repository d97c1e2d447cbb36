"""The Optuna study: which trials exist, what values they got, who runs them and how they ended."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import BaseStorage, JournalStorage, RDBStorage, journal
from optuna.trial import FrozenTrial, TrialState

from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact, with_secrets
from torchtitan_like.seeding import derive_seed
from torchtitan_like.tools.sweep.results import Outcome, SweepResult, TrialRecord
from torchtitan_like.tools.sweep.settings import MAX_TRIALS, SEED, Search
from torchtitan_like.tools.sweep.space import Choices, Space, describe, grid_point, without_secrets

VERSION = 2
_FILES = {"journal": "study.journal", "sqlite": "study.db"}
_STATES: dict[str, TrialState] = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


class Study:
    """A search in its storage. `identity` is whatever else must be the same for two launches to share trials.

    Each point of the space gets one trial for each of `repeats`, which holds further values: an arm and a seed.
    """

    def __init__(
        self, search: Search, space: Space, identity: dict[str, Any], repeats: Sequence[dict[str, Any]] = ({},)
    ) -> None:
        self.search, self.space, self.folder = search, space, Path(search.folder).resolve()
        self.shown_space = without_secrets(space)
        self.repeats, self.size = repeats, search.count_trials(space) * len(repeats)
        if self.size > MAX_TRIALS:
            raise ConfigError(
                f"with its arms and seeds the sweep has {self.size:,} trials; the limit is {MAX_TRIALS:,}"
            )
        shared = search.model_dump(include={"sampler", "seed", "direction"})
        self._identity = json.loads(json.dumps({**identity, **shared, "space": describe(space)}, default=str))
        self._name = search.name or ("sweep" if search.storage in _FILES else self.folder.name)
        optuna.logging.set_verbosity(optuna.logging.WARNING)

    def earlier(self) -> dict[str, Any] | None:
        """What an earlier launch gave to `open`, or None for a new search. Creates nothing in the folder."""
        has_trials = (self.folder / "trials").exists()
        file = self._file()
        if file is None or file.exists():
            storage = self._connect()
            if self._name in optuna.get_all_study_names(storage):
                study = optuna.load_study(study_name=self._name, storage=storage)
                if "sweep" in study.user_attrs or study.trials:
                    return self._check(study.user_attrs.get("sweep"))
        if has_trials:
            raise ConfigError(f"{self.search.folder} holds the trials of another study; choose another folder")
        return None

    def open(self, frozen: dict[str, Any]) -> None:
        """Create the study or join it. Later launches get `frozen` back from `earlier`, without its secrets."""
        if file := self._file():
            file.parent.mkdir(parents=True, exist_ok=True)
        self._storage = self._connect()
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=self._name,
            direction=self.search.direction,
            pruner=_pruner(self.search),
            load_if_exists=True,
        )
        self._id = self._storage.get_study_id_from_name(self._name)
        if "sweep" not in self._study.user_attrs:
            record = {"version": VERSION, "identity": redact(self._identity), "frozen": redact(frozen)}
            self._study.set_user_attr("sweep", record | {"labels": _labels(self.shown_space)})
        record = self._study.user_attrs["sweep"]
        self._check(record)
        self._labels = record.get("labels") or _labels(self.space)  # Version 1 stored the choices themselves.

    def folder_of(self, number: int) -> Path:
        return self.folder / "trials" / f"{number:03d}"

    def unfinished(self) -> list[FrozenTrial]:
        running = self._study.get_trials(deepcopy=False, states=(TrialState.RUNNING,))
        return [trial for trial in running if trial.number < self.size]

    def is_full(self) -> bool:
        return self._storage.get_n_trials(self._id) >= self.size

    def add(self) -> int | None:
        """The number of a new trial. When two machines ask for the last one, the surplus trial is never run."""
        number = self.size if self.is_full() else self._study.ask().number
        return number if number < self.size else None

    def get(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(self._trial_id(number))

    def set_owner(self, number: int, owner: dict[str, str] | None) -> bool:
        """Say who runs a trial as of now. False if it has ended."""
        try:
            self._storage.set_trial_user_attr(self._trial_id(number), "owner", owner and {**owner, "at": time.time()})
        except optuna.exceptions.UpdateFinishedTrialError:
            return False
        return True

    def params(self, number: int) -> dict[str, Any]:
        """A trial's values: drawn the first time, and the same ever after."""
        first = number - number % len(self.repeats)
        if number != first:
            self.params(first)
            for name, value in self.get(first).params.items():
                self._set(number, name, self._distribution(name).to_internal_repr(value))
        elif self.search.sampler == "grid":
            self._put_on_grid(number)
        self._study.sampler = self._sampler(number)
        trial = optuna.Trial(self._study, self._trial_id(number))
        for name in self.space:
            axis = self._distribution(name)
            if isinstance(axis, CategoricalDistribution):
                trial.suggest_categorical(name, axis.choices)
            elif isinstance(axis, IntDistribution):
                trial.suggest_int(name, axis.low, axis.high, step=axis.step, log=axis.log)
            elif isinstance(axis, FloatDistribution):
                trial.suggest_float(name, axis.low, axis.high, step=axis.step, log=axis.log)
        return self._decode(self.get(number), self.space)

    def shown_params(self, number: int) -> dict[str, Any]:
        """The values that `params` has drawn, without their secrets."""
        return self._decode(self.get(number), self.shown_space)

    def report(self, number: int, curve: dict[int, float]) -> bool:
        """Store the curve's new points, and say whether the trial is poor enough to stop."""
        known = self.get(number).intermediate_values
        news = {step: value for step, value in curve.items() if step not in known}
        for step, value in news.items():
            self._storage.set_trial_intermediate_value(self._trial_id(number), step, value)
        # Asked even when it is too early to act, since successive halving notes each trial's standing as it is asked.
        is_poor = bool(news and self._study.pruner.prune(self._study, self.get(number)))
        return is_poor and self._storage.get_n_trials(self._id, TrialState.COMPLETE) >= self.search.prune_after_trials

    def finish(self, number: int, outcome: Outcome) -> None:
        try:
            if outcome.reason:
                self._storage.set_trial_user_attr(self._trial_id(number), "reason", redact(outcome.reason))
        except optuna.exceptions.UpdateFinishedTrialError:  # Another machine took it over, and was quicker.
            return
        self._study.tell(number, outcome.value, _STATES[outcome.state], skip_if_finished=True)

    def result(self) -> SweepResult:
        names: dict[TrialState, Any] = {state: name for name, state in _STATES.items()}
        records = [
            TrialRecord(
                number=trial.number,
                params=self._decode(trial, self.space),
                shown_params=self._decode(trial, self.shown_space),
                state=names[trial.state],
                value=trial.value,
                reason=trial.user_attrs.get("reason"),
                folder=self.folder_of(trial.number),
                curve=dict(sorted(trial.intermediate_values.items())),
            )
            for trial in self._study.get_trials(deepcopy=False, states=tuple(names))
        ]
        return SweepResult(records, self.folder, self.search.direction, len({each.get(SEED) for each in self.repeats}))

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        """Seeded per trial: one seed for all would draw the first values again after a restart, or on each machine."""
        seed = derive_seed(self.search.seed, "trial", number) % 2**32
        if self.search.sampler != "tpe":
            return optuna.samplers.RandomSampler(seed)
        repeats, points = len(self.repeats), self.size // len(self.repeats)
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(10, max(4, points // 3)) * repeats)

    def _put_on_grid(self, number: int) -> None:
        """Optuna's GridSampler holds the whole grid in memory, and works only inside `Study.optimize`."""
        for name, index in grid_point(self.space, number // len(self.repeats)).items():
            dimension = self.space[name]
            self._set(number, name, index if isinstance(dimension, Choices) else dimension.at(index))

    def _set(self, number: int, name: str, stored: float) -> None:
        if name not in self.get(number).params:
            self._storage.set_trial_param(self._trial_id(number), name, float(stored), self._distribution(name))

    def _decode(self, trial: FrozenTrial, space: Space) -> dict[str, Any]:
        params = {name: trial.params[name] for name in space}
        for name, labels in self._labels.items():
            params[name] = space[name].at(labels.index(params[name]))
        return params | self.repeats[trial.number % len(self.repeats)]

    def _distribution(self, name: str) -> BaseDistribution:
        dimension = self.space[name]
        if isinstance(dimension, Choices):
            return CategoricalDistribution(self._labels[name])
        if dimension.integer:
            return IntDistribution(int(dimension.low), int(dimension.high), dimension.log, int(dimension.step or 1))
        return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)

    def _check(self, record: Any) -> dict[str, Any]:
        where = self.search.folder if self.search.storage in _FILES else f"the study {self._name!r}"
        if not isinstance(record, dict):
            raise ConfigError(f"{where} was made by another program; choose another name")
        if record["version"] > VERSION:
            raise ConfigError(f"{where} is a sweep of version {record['version']}; upgrade torchtitan-like")
        for key, value in self._identity.items():
            if with_secrets(record["identity"].get(key), value) != value:
                was = json.dumps(redact(record["identity"].get(key)))[:300]
                raise ConfigError(f"{where} holds a sweep with another {key}, {was}; restore it, or use another folder")
        return record["frozen"]

    def _file(self) -> Path | None:
        storage = self.search.storage
        if storage.startswith("sqlite:///"):
            return Path(storage.removeprefix("sqlite:///").partition("?")[0]).expanduser()
        return self.folder / _FILES[storage] if storage in _FILES else None

    def _connect(self) -> BaseStorage:
        url, file = self.search.storage, self._file()
        try:
            if url == "journal":
                # Optuna's own lock is a link, which a killed process leaves in everybody's way for 30 seconds.
                lock: Any = FileLock(f"{file}.lock")
                return JournalStorage(journal.JournalFileBackend(str(file), lock))
            if url.startswith("redis"):
                return JournalStorage(journal.JournalRedisBackend(url))
            if file is None:
                return RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
            from sqlalchemy import URL

            with FileLock(f"{file}.lock"):  # Two processes would both create the tables.
                return RDBStorage(url if "?" in url else URL.create("sqlite", database=str(file)).render_as_string())
        except Exception as error:  # Each database driver has errors of its own.
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise ConfigError(redact(f"cannot open the storage {file or url}: {cause}")) from None


def _labels(space: Space) -> dict[str, list[Any]]:
    return {name: axis.labels() for name, axis in space.items() if isinstance(axis, Choices)}


def _pruner(search: Search) -> optuna.pruners.BasePruner:
    if search.pruner == "median":
        return optuna.pruners.MedianPruner(n_startup_trials=0, n_warmup_steps=search.prune_after_steps)
    if search.pruner == "halving":
        return optuna.pruners.SuccessiveHalvingPruner(max(1, search.prune_after_steps), reduction_factor=2)
    return optuna.pruners.NopPruner()
