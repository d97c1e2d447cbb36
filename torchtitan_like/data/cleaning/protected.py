"""Collecting the text that `data.decontaminate` keeps out of training."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Task
from torchtitan_like.data.cleaning import quotes
from torchtitan_like.data.cleaning.quotes import BOILERPLATE_TEXTS, FEWEST_WORDS, WORDS, ProtectedText
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.data.opening import OpenSource
from torchtitan_like.data.ordering.plan import find_saved_step
from torchtitan_like.data.ordering.stream import Stream, complement, subtract
from torchtitan_like.data.preparing.remembered import Arrays, remembered
from torchtitan_like.data.reading.questions import read_questions
from torchtitan_like.data.saved_step import SavedStep
from torchtitan_like.data.validation_set import open_validation_sources
from torchtitan_like.errors import ConfigError, require_extra
from torchtitan_like.runtime.busy_hub import cached_or_fetched


class Text(NamedTuple):
    place: str
    hashes: np.ndarray
    """Those of its runs of words."""
    word_counts: set[int]


def protected_text(
    config: JobConfig, encoder: Encoder | None, found: tuple[SavedStep | None, bool] | None = None
) -> ProtectedText:
    if encoder is None:
        raise ConfigError("data.decontaminate compares words, so it needs a tokenizer; remove it")
    texts, is_long = list[Text](), list[bool]()
    for task in config.validation.tasks:
        for place, question, answer in _questions(task):
            own = [quotes.words_of(question), quotes.words_of(f"{question} {answer}")]
            texts.append(Text(place, np.concatenate(list(map(quotes.own_runs, own))), {len(words) for words in own}))
            is_long.append(len(own[1]) >= FEWEST_WORDS)
    for opened in open_validation_sources(config, encoder, found or find_saved_step(config)).values():
        quotes.require_text(opened.opener, opened.stream)
        texts += _documents(opened, encoder)

    seen, runs = set[str](), [np.empty(0, np.uint64)]
    for _, hashes, _ in texts:
        key = xxh3_128_hexdigest(hashes.tobytes())
        runs.append(hashes[:0] if key in seen else np.unique(hashes))  # Copies of a text count once.
        seen.add(key)
    owners = np.repeat(np.arange(len(texts), dtype=np.uint32), [len(own) for own in runs[1:]])
    hashes, firsts, counts = np.unique(np.concatenate(runs), return_index=True, return_counts=True)
    hashes, owners = hashes[counts <= BOILERPLATE_TEXTS], owners[firsts[counts <= BOILERPLATE_TEXTS]]
    if not len(hashes):
        raise ConfigError("data.decontaminate has no text to look for; set validation.enable or validation.tasks")
    sizes = np.where(is_long, np.bincount(owners, minlength=len(is_long))[: len(is_long)], 0)
    lengths = sorted({min(WORDS, count) for text in texts for count in text.word_counts if count})
    fingerprint = xxh3_128_hexdigest(hashes.tobytes() + sizes.tobytes())[:12]
    return ProtectedText(hashes, owners, sizes, lengths, [text.place for text in texts], encoder, fingerprint)


def _questions(task: Task) -> Iterator[tuple[str, str, str]]:
    """Give each question's place, its text and its right answer, where that is text."""
    if task.path:
        for line, context, choices, right in read_questions(task):
            yield f"{task.path}, line {line}", context, choices[right]
        return
    require_extra("lm_eval", "eval", f"validation.tasks: {task.name}, which has no path,")
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=task.include_path, include_defaults=False)
    manager = manager if task.title in manager.all_tasks else TaskManager(include_path=task.include_path)
    if task.title not in manager.all_tasks:
        raise ConfigError(f"validation.tasks: lm-eval has no task {task.title!r}")
    for name, each in cached_or_fetched(partial(manager.load, [task.title]))["tasks"].items():
        for number, record in each.doc_iterator(limit=task.limit):
            question, answer = each.doc_to_text(record), each.doc_to_target(record)
            if isinstance(question, int):  # The choices are contexts, and it names the right one.
                question = each.doc_to_choice(record)[question]
            if isinstance(answer, int) and each.config.doc_to_choice is not None:
                answer = each.doc_to_choice(record)[answer]
            if each.should_decontaminate():  # The task names the question without its prompt's template.
                yield f"{name}, question {number + 1}", str(each.doc_to_decontamination_query(record)), ""
            yield f"{name}, question {number + 1}", question, answer if isinstance(answer, str) else ""


def _documents(opened: OpenSource, encoder: Encoder) -> Iterator[Text]:
    stream = opened.stream
    others = complement(opened.split.validation, stream.tokens)
    for file in stream.files:
        near = others[(others[:, 1] > file.start) & (others[:, 0] < file.start + file.part.tokens)]
        if len(bounds := subtract(file.documents(), near, stream.tokens)):
            key = ("runs", file.number, xxh3_128_hexdigest((bounds - file.start).tobytes()))
            found = remembered(file.shard.folder, key, partial(_hash_documents, stream, bounds, encoder))
            runs = np.split(found["hashes"], found["ends"][:-1])
            for line, hashes, words in zip(found["lines"], runs, found["words"].tolist(), strict=True):
                yield Text(f"{file.part.path}, line {line}", hashes, {words})


def _hash_documents(stream: Stream, bounds: np.ndarray, encoder: Encoder) -> Arrays:
    hashes, words = [], []
    for start, stop in bounds.tolist():
        first, *others = quotes.document_words(stream, start, stop, encoder)
        hashes.append(np.concatenate([quotes.own_runs(first), *(quotes.run_hashes(each, [WORDS]) for each in others)]))
        words.append(len(first))
    lines = np.array([stream.place(start)[1] for start, _ in bounds.tolist()])
    ends = np.cumsum([len(own) for own in hashes])
    return {"lines": lines, "hashes": np.concatenate(hashes), "ends": ends, "words": np.array(words)}
