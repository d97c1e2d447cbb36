"""Everything about a sweep that can be checked before its first trial: the schema first, then the model and data."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

from torchtitan_like.config import JobConfig, load_config
from torchtitan_like.config.keys import annotation_of, type_name
from torchtitan_like.config.section import alternatives
from torchtitan_like.console import notice, quiet
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.redact import redact
from torchtitan_like.tools.sweep.results import show
from torchtitan_like.tools.sweep.same_text import check_same_text
from torchtitan_like.tools.sweep.settings import ARM, SEED, SweepFile
from torchtitan_like.tools.sweep.space import Range, Space, parse_dimension

LOWER_IS_BETTER = ("val_loss", "val_bits_per_byte", "loss", "grad_norm", "peak_memory_bytes", "step_seconds")
HIGHER_IS_BETTER = ("tokens_per_second", "mfu", "tflops")
RISING_SCORES = ("val_acc", "val_acc_norm", "val_acc_mutual_info", "val_exact_match", "val_f1", "val_mcc")
"""Of tasks, each logged as `SCORE/TASK`."""
RISING_REWARDS = ("rewards/accuracy", "rewards/margin", "rewards/chosen")
"""Of training on preferences. Validation has them too, also for each set."""
MAX_COMPANIONS = 64
"""How many combinations of the other keys' values are tried before one key's value counts as impossible."""


def parse_space(sweep: SweepFile) -> Space:
    """The space, with each range of the kind that its setting takes."""
    for name, table in {**sweep.arms, "predict": sweep.predict or {}}.items():
        for key in table:
            if key in sweep.space or (key.startswith("job.") and key != "job.description"):
                raise ConfigError(f"{name} cannot set {key}, which is searched or belongs to the whole sweep")
    if sweep.seeds > 1 and any(SEED in table for table in (sweep.space, *sweep.arms.values())):
        raise ConfigError(f"seeds = {sweep.seeds} varies {SEED}; remove it from [space] and [arms]")
    if "job.dump_folder" in sweep.set:
        raise ConfigError("job.dump_folder cannot be set: each trial gets its own, under the sweep's `folder`")
    if sweep.set.get("job.snapshot") is False:
        raise ConfigError("job.snapshot cannot be turned off: a sweep always runs from a copy of the code")
    space: Space = {}
    for key, given in sweep.space.items():
        annotation = annotation_of(JobConfig, key.split("."))
        kinds = alternatives(annotation)
        if key.startswith("job.") and key != "job.description":
            raise ConfigError(f"{key} cannot be searched: all trials share one copy of the code, in one folder")
        if key in sweep.set:
            raise ConfigError(f"{key} is both set and searched; keep it in [set] or in [space]")
        space[key] = parse_dimension(key, given, integer=False if float in kinds else int in kinds or None)
        if isinstance(space[key], Range) and not {int, float, Any} & set(kinds):
            raise ConfigError(f"space {key!r}: it takes {type_name(annotation)}, not a range; list its choices")
    return space


def check_sweep(sweep: SweepFile, space: Space) -> JobConfig:
    """Returns the config of one trial that could run."""
    models, configs = _Models(sweep, space), list[JobConfig]()
    for name in sweep.arms:
        try:
            configs += _check_arm(sweep, space, {ARM: name}, models)
        except ConfigError as error:
            raise ConfigError(f"arm {name}: {error}") from None
    configs = configs or _check_arm(sweep, space, {}, models)
    check_same_text(sweep.metric, configs)
    return configs[0]


def _check_arm(sweep: SweepFile, space: Space, arm: dict[str, str], models: "_Models") -> list[JobConfig]:
    """Returns trials that could run, which between them have every choice and both ends of every range."""

    def config_of(params: dict[str, Any]) -> JobConfig:
        config = load_config(sweep.config, sweep.overrides(params | arm))
        _check_metric(sweep.metric, config)
        return config

    _check_values(space, config_of)
    models.crashes.clear()
    possible = _check_values(space, lambda params: models.check(config_of(params)))
    if len(models.crashes) == len(possible):
        raise models.crashes[0]
    if models.crashes:
        notice(f"Some trials will fail, since building the model raises {models.crashes[0]!r} for some values.")
    for params in possible:
        models.prepare_data(config_of(params))
    return [config_of(params) for params in possible]


def _check_values(space: Space, check: Callable[[dict[str, Any]], object]) -> list[dict[str, Any]]:
    """Refuse a value that fails whatever the other keys are. Returns the combinations that passed."""
    if not space:
        check({})
        return [{}]
    probes = {key: dimension.probes() for key, dimension in space.items()}
    faults: dict[str, str | None] = {}
    passed: list[dict[str, Any]] = []

    def fault_of(values: tuple[Any, ...]) -> str | None:
        if (text := json.dumps(values)) not in faults:
            try:
                check(params := dict(zip(space, values, strict=True)))
                passed.append(params)
                faults[text] = None
            except ConfigError as error:
                faults[text] = str(error)
        return faults[text]

    refused = []
    for key, value in ((key, value) for key, values in probes.items() for value in values):
        combinations = list(itertools.islice(itertools.product(*{**probes, key: [value]}.values()), MAX_COMPANIONS))
        if all(map(fault_of, combinations)):
            refused.append((key, value, fault_of(combinations[0]) or ""))
    if refused:
        # When nothing passes, the fault is in the key that the message names, or else outside the space.
        named = [each for each in refused if each[0].rpartition(".")[2] in each[2]]
        key, value, fault = (named or refused)[0]
        raise ConfigError(f"space {key!r} includes {show(redact(value, key))}, but {fault}" if passed else fault)
    return passed


def _check_metric(metric: str, config: JobConfig) -> None:
    if metric.startswith("val_") and not config.validation.enable:
        raise ConfigError(f'metric = "{metric}" needs validation; put "validation.enable" = true under [set]')
    tasks, scores = config.validation.tasks, ("val_acc", "val_acc_norm", "val_answer_bits_per_byte")
    known = [*LOWER_IS_BETTER, *HIGHER_IS_BETTER, *(f"{score}/{task.title}" for task in tasks for score in scores)]
    # Only the run knows the names of its terms, of its sources, and of what the harness reports.
    unlisted = ("loss/", "train_loss/", "val_loss/", "val_bits_per_byte/")
    of_harness = metric.startswith("val_") and "/" in metric and not all(task.path for task in tasks)
    if not (metric in known or metric.startswith(unlisted) or of_harness or config.plugins or config.job.imports):
        hint = did_you_mean(metric, known) or f"; use one of {', '.join(known)}"
        raise ConfigError(f'metric = "{metric}" is not a figure that the run logs{hint}')


class _Models:
    """The checks that a trial would make as it starts. They import torch and the model."""

    def __init__(self, sweep: SweepFile, space: Space) -> None:
        self.sweep, self.space = sweep, space
        self.crashes: list[Exception] = []
        self._tokenizers: dict[str, Any] = {}
        self._prepared: set[str] = set()

    def check(self, config: JobConfig) -> None:
        from torchtitan_like import engine

        spec = engine.find_spec(config)
        if build := spec.build_tokenizer_fn:
            spec = dataclasses.replace(spec, build_tokenizer_fn=functools.partial(self._tokenizer, build))
        try:
            with quiet():  # Each trial's log has its notices.
                run = engine.resolve(config, self.sweep.nproc, spec, runs_model=False)
        except ConfigError:
            raise
        except Exception as error:  # A fault of the model's own code, which those trials will record.
            self.crashes.append(error)
            return
        self._check_integer_ranges(run.model_args)

    def _tokenizer(self, build: Callable[[JobConfig], Any], config: JobConfig) -> Any:
        if (key := config.model.model_dump_json(exclude={"args"})) not in self._tokenizers:
            self._tokenizers[key] = build(config)
        return self._tokenizers[key]

    def prepare_data(self, config: JobConfig) -> None:
        """Once for all trials, which would otherwise each wait for it or each fail on it."""
        from torchtitan_like.tools.peek import prepare

        sources = [config.training.dataset, config.training.dataset_path, *(each.path for each in config.data.sources)]
        key = repr((config.model.name, config.model.tokenizer, config.validation.dataset_path, sources))
        if key not in self._prepared:
            self._prepared.add(key)
            config.training.fill_in(1)
            config.validation.tasks = [task for task in config.validation.tasks if task.path]  # The rest need the Hub.
            prepare(config)

    def _check_integer_ranges(self, model_args: Any) -> None:
        """`{ low = 0, high = 1 }` for a dropout rate would only ever draw 0 and 1."""
        for key, dimension in self.space.items():
            is_guess = isinstance(dimension, Range) and dimension.integer and "integer" not in self.sweep.space[key]
            if is_guess and isinstance(getattr(model_args, key.removeprefix("model.args."), None), float):
                raise ConfigError(f"{key} takes any number; write its range's ends as in 1.0, or add integer = true")
