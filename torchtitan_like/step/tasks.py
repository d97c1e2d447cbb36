"""`[[validation.tasks]]` measures accuracy, and the bits per byte of the right answers."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Protocol

from torchtitan_like.config.data import Task
from torchtitan_like.console import notice
from torchtitan_like.data.reading.questions import read_questions
from torchtitan_like.errors import ConfigError, require_extra
from torchtitan_like.hub.inference.likelihood import Scorer, encode_pair


class OpenTask(Protocol):
    def figures(self, scorer: Scorer, window: int) -> dict[str, float]:
        """Each as `METRIC/TASK`."""


def open_tasks(tasks: Sequence[Task], tokenizer: Any, window: int) -> list[OpenTask]:
    """`window` is the shortest length of sequence with which the tasks will be scored."""
    return [FileTask(task, tokenizer, window) if task.path else _of_harness(task, tokenizer, window) for task in tasks]


def _of_harness(task: Task, tokenizer: Any, window: int) -> OpenTask:
    require_extra("lm_eval", "eval", f"validation.tasks: {task.name}, which has no path,")
    from torchtitan_like.hub.inference.harness import HarnessTask

    return HarnessTask(task, tokenizer, window)


class FileTask:
    def __init__(self, task: Task, tokenizer: Any, window: int) -> None:
        self.name, self.questions, self.pairs, self.right_bytes = task.title, read_questions(task), [], 0
        for line, context, choices, right in self.questions:
            for place, choice in enumerate(choices):
                is_apart = not context or context[-1].isspace() or choice[0].isspace()
                space = "" if is_apart else " "
                ending = (space if task.delimiter is None else task.delimiter) + choice
                self.pairs.append(encode_pair(tokenizer, context, ending))
                if place == right:  # White space at the end of the context is scored with the answer.
                    self.right_bytes += len((context[len(context.rstrip()) :] + ending).encode())
                if not 0 < (count := len(self.pairs[-1][1])) <= window:
                    fix = f"raise training.seq_len from {window}" if count else "give the task a delimiter"
                    raise ConfigError(f"{task.path}, line {line}: an answer has {count} tokens of its own; {fix}")
        lengths = [len(context) + len(ending) - 1 for context, ending in self.pairs]
        if cut := sum(length > window for length in lengths):
            notice(
                f"{task.path}: {cut:,} of {len(lengths):,} answers are scored without the start of their question, as "
                f"in the harness; training.seq_len = {max(lengths)} would hold all."
            )

    def figures(self, scorer: Scorer, window: int) -> dict[str, float]:
        """A cloze answer is right if greedy decoding would write it."""
        scores, nats, hits = iter(scorer(self.pairs)), 0.0, []
        for _, _, choices, right in self.questions:
            own = [next(scores) for _ in choices]
            sums = [each.log_probability for each in own]
            means = [total / len(choice) for total, choice in zip(sums, choices, strict=True)]
            chosen = {"acc": sums.index(max(sums)) == right, "acc_norm": means.index(max(means)) == right}
            hits.append(chosen if len(choices) > 1 else {"acc": own[0].is_greedy})
            nats -= sums[right]
        found = {metric: statistics.fmean(hit[metric] for hit in hits) for metric in hits[0]}
        found["answer_bits_per_byte"] = nats / math.log(2) / self.right_bytes
        return {f"{metric}/{self.name}": value for metric, value in found.items()}
