"""lm-evaluation-harness tasks that are scored by likelihood. This module needs the `eval` extra."""

import logging
import math
import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from torchtitan_like.config.data import Task
from torchtitan_like.console import quiet
from torchtitan_like.errors import ConfigError, RunError, did_you_mean
from torchtitan_like.hub.inference.likelihood import Scorer, context_ids, empty_context
from torchtitan_like.hub.inference.sampling import text_ids
from torchtitan_like.protocols import Pair, Score
from torchtitan_like.runtime.busy_hub import cached_or_fetched

_SEED = 1234  # The harness's own, for numpy and for the examples in a prompt.


class LikelihoodModel(TemplateLM):
    """A model as the harness wants it, for all but generation."""

    def __init__(self, tokenizer: Any, window: int, scorer: Scorer | None = None) -> None:
        super().__init__()
        self.encoder, self.window, self.scorer = tokenizer, window, scorer

    @property
    def eot_token_id(self) -> int:
        return empty_context(self.encoder)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        if add_special_tokens is False:
            return text_ids(self.encoder, string)
        return context_ids(self.encoder, string)

    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> Sequence[tuple[float, bool]]:
        return self.scorer([request[1:] for request in requests]) if self.scorer else []

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows, totals = [], [0.0] * len(requests)
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])  # With any BOS, as the harness does, though its window adds one.
            own = get_rolling_token_windows(ids, self.eot_token_id, self.window, 1)
            windows += [(number, *make_disjoint_window(window)) for window in own]
        for (number, *_), (total, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += total
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        raise ConfigError(f"{requests[0].task_name} generates text, which a run cannot score; use `eval --tasks`")


def find_tasks(
    names: Sequence[str], folder: str | None, keys: Sequence[str] = ("--tasks", "--include-path")
) -> TaskManager:
    """The harness's own tasks take seconds to index, so they are read only if the folder does not have them all."""
    if folder is not None and not os.path.isdir(folder):
        raise ConfigError(f"{keys[1]}: {folder} is not a folder")
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            raise ConfigError(f"{keys[0]}: lm-eval has no task {name!r}{did_you_mean(name, manager.all_tasks)}")
    return manager


def reported(report: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    """The task, the metric and the value of each figure."""
    for task, figures in report["results"].items():
        for name, value in figures.items():
            if "," in name and not isinstance(value, str):
                yield task, name.removesuffix(",none"), float(value)


class HarnessTask:
    """A task or a group. Every rank builds the same requests, and the harness turns their scores into its metrics."""

    def __init__(self, task: Task, tokenizer: Any, window: int) -> None:
        self.settings, self.tokenizer = task, tokenizer
        manager = find_tasks([task.title], task.include_path, ("validation.tasks", "validation.tasks: include_path"))
        try:
            self.loaded = cached_or_fetched(_as_the_harness_starts()(lambda: manager.load([task.title])))
        except OSError as error:
            raise RunError(f"lm-eval could not read the data of {task.name}: {error}") from None
        for each in self.loaded["tasks"].values():
            own = each.get_config("num_fewshot")
            if own == 0 and task.num_fewshot:
                raise ConfigError(f"validation.tasks: {task.name} takes no examples in its prompt; remove num_fewshot")
            each.set_config(key="num_fewshot", value=(own or 0) if task.num_fewshot is None else task.num_fewshot)

        def rehearse(pairs: Sequence[Pair]) -> list[Score]:
            if (longest := max((len(ending) for _, ending in pairs), default=0)) > window:
                raise ConfigError(
                    f"{task.name} has an answer of {longest} tokens; raise training.seq_len from {window}"
                )
            return [Score(-1.0, False)] * len(pairs)

        self.figures(rehearse, window)  # What would fail does so now, and not hours into the run.

    def figures(self, scorer: Scorer, window: int) -> dict[str, float]:
        tasks, model = self.loaded["tasks"], LikelihoodModel(self.tokenizer, window, scorer)
        for task in tasks.values():
            task.set_fewshot_seed(_SEED)
        with _as_the_harness_starts(), quiet():
            report = evaluate(model, self.loaded, self.settings.limit, bootstrap_iters=0, log_samples=False)
        found = {f"{metric}/{name}": value for name, metric, value in reported(report) if "stderr" not in metric}
        answers = {name: list(_right_answers(task)) for name, task in tasks.items()}
        answers[self.settings.title] = [each for own in answers.values() for each in own]  # A group's, all together.
        for name, own in answers.items():
            if size := sum(size for _, size in own):
                found[f"answer_bits_per_byte/{name}"] = -sum(nats for nats, _ in own) / math.log(2) / size
        return found


def _right_answers(task: Any) -> Iterator[tuple[float, int]]:
    """Yield the log-probability and the bytes of each question's right answer, or of the first if it has several."""
    if task.OUTPUT_TYPE not in ("multiple_choice", "loglikelihood"):
        return
    for request in task.instances:
        right = 0
        if task.OUTPUT_TYPE == "multiple_choice":
            right = task.doc_to_text(request.doc) if task.multiple_input else task.doc_to_target(request.doc)
            right = right[0] if isinstance(right, list) and right else right
            if isinstance(right, str) and right in (choices := task.doc_to_choice(request.doc)):
                right = choices.index(right)
        context, ending = request.args[:2]
        if request.idx == right and (context or "acc_mutual_info" not in task._metric_fn_list):
            yield request.resps[0][0], len((context[len(context.rstrip()) :] + ending).encode())


@contextmanager
def _as_the_harness_starts() -> Iterator[None]:
    """Some tasks shuffle their choices. The run's own generators are put back, and its output stays its own."""
    states, log = (random.getstate(), np.random.get_state()), logging.getLogger("lm_eval")
    level = log.level
    random.seed(0)
    np.random.seed(_SEED)
    log.setLevel(logging.ERROR)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        log.setLevel(level)
