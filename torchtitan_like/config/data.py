"""`[data]` and `[validation]`."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from torchtitan_like.config.section import Section, UserPath, require_rising

Format = Literal[
    "auto", "text", "lines", "jsonl", "csv", "parquet", "arrow", "wikitext", "chat", "ids", "uint16", "uint32"
]
FieldName = Literal[
    "messages",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "system",
    "history",
    "tools",
    "chosen",
    "rejected",
    "input_ids",
    "labels",
]


class Source(Section):
    """One entry of `[[data.sources]]`."""

    path: UserPath
    """A file, folder, glob or URL, or the name of a corpus such as `python-stdlib` or `c4`."""
    name: str | None = None
    """What reports and `weight_schedule` call this source. Unset: the last part of its path."""
    weight: NonNegativeFloat | None = None
    """This source's share of the tokens, relative to the other weights. Unset on all: each by its size."""
    text_field: str = "text"
    """The field or column that holds the text, a chat or token ids; `a.b` is `b` inside `a`, and `a.*` each item."""
    fields: dict[FieldName, str] | None = None
    """What this source calls the fields of an example, such as `{ instruction = "question", output = "answer" }`."""
    may_drop: list[str] | None = None
    """Fields and roles of an example that need not reach the model, such as `explanation`. Losing others is refused."""
    extensions: Annotated[list[str], Field(min_length=1)] | None = None
    """Take the files with these extensions, such as `["py", "rs"]`. Unset: those of the known formats."""
    subset: str | None = None
    """One config of a dataset card, or a subfolder: what `load_dataset` calls `name`."""
    format: Format = "auto"
    """`auto` goes by name and content; `lines`: a document a line; `chat`, `ids`: such records; `uint16`: bare ids."""
    max_tokens: PositiveInt | None = None
    """Take whole files, in seeded order, up to this many tokens. Unset: all."""
    stream: bool | None = None
    """Fetch and tokenise the files as the run goes. Unset: if they are remote, and without `max_tokens` or `dedup`."""
    where: str | None = None
    """Keep only the records that match a condition on their fields, such as `meta.score >= 3 and lang == 'en'`."""
    dedup: bool = False
    """Keep only the first of documents that are exactly the same."""
    fim_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of documents that are rearranged for fill-in-the-middle, as prefix, suffix and middle."""
    eos_id: NonNegativeInt | None = None
    """The id that ends a document in ready-made token files. Unset: the tokenizer's."""
    parse_special_tokens: bool | None = None
    """`data.parse_special_tokens` for this source alone."""
    image_field: str | None = None
    """The field with a record's images; `""` reads only the text. Unset: `images` or `image`, in a local file."""
    image_folder: UserPath | None = None
    """Where the relative paths of its images start. Unset: at the folder of the record's file."""
    fetch_images: bool = False
    """Download the images that records give as URLs, once, into the cache."""

    @model_validator(mode="after")
    def _check_streaming(self) -> Self:
        if self.stream and self.max_tokens:
            raise ValueError("max_tokens prepares some files ahead, and stream fetches all as the run goes; keep one")
        if self.stream and self.dedup:
            raise ValueError("dedup compares all documents, so it must prepare them ahead; remove it, or stream")
        return self


class WeightChange(Section):
    """One entry of `[[data.weight_schedule]]`."""

    step: Annotated[int, Field(ge=2)]
    """The first step with the new weights."""
    weights: dict[str, NonNegativeFloat]
    """Source name to its new weight. Sources that are left out keep theirs."""


class Data(Section):
    """The corpus and its order."""

    sources: list[Source] = []
    """The corpora to mix."""
    weight_schedule: list[WeightChange] = []
    """Later changes of the sources' weights (annealing)."""
    shuffle: bool = True
    """Visit the samples in a fresh seeded order each epoch."""
    skip_steps: list[PositiveInt] = []
    """Jump over the batches that these steps would take in a run without skips; later batches move up."""
    document_masking: bool = False
    """Keep attention inside each document."""
    pairs: bool = False
    """Read each record as a chosen and a rejected answer, which share one sample. `[plugins.dpo]` sets it."""
    chat_template: UserPath | None = None
    """Replaces the tokenizer's chat template: `plain`, a Jinja file, or another tokenizer's folder or hub id."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Defaults for the chat template's variables, such as `enable_thinking`. Checkpoints and exports keep them."""
    parse_special_tokens: bool | None = None
    """Read a special token's spelling in the data, such as `<|endoftext|>`, as that token. Unset: it stays text."""
    on_error: Literal["stop", "skip"] = "stop"
    """Stop at a broken record or archive, or skip, count and report it."""
    max_left_out: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Stop if more than this share of a source's examples is too long, or loses its answer to the chat template."""
    cache_folder: UserPath | None = None
    """Where tokenised data is kept. Unset: $TORCHTITAN_LIKE_CACHE, or ~/.cache/torchtitan_like."""
    cache_max_gb: PositiveFloat | None = None
    """Keep the tokens of streamed sources below this size, by deleting those that were used longest ago."""
    stream_window: PositiveInt = 16
    """How many files of a streamed source are shuffled together. The cache must hold twice as many."""
    decontaminate: bool = False
    """Also drop training documents that quote `validation.tasks` or the validation text. Exact copies always go."""
    num_workers: NonNegativeInt | None = None
    """Processes per rank that read batches ahead. Unset: one on a GPU, or four with images, and none on a CPU."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        require_rising("weight_schedule", self.weight_schedule)
        if len({source.weight is None for source in self.sources}) > 1:
            raise ValueError("only some sources have a weight; give each one, or none to mix them by size")
        return self


class Task(Section):
    """One entry of `[[validation.tasks]]`."""

    path: UserPath | None = None
    """A local file of multiple-choice or cloze questions."""
    name: str | None = None
    """With `path`, what the log calls the task (unset: the file's name). Without, a task of lm-evaluation-harness."""
    limit: PositiveInt | None = None
    """Score only the first this many questions."""
    fields: dict[Literal["context", "choices", "answer"], str | list[str]] | None = None
    """What the file calls a question's fields, such as `{ context = "goal", choices = ["sol1", "sol2"] }`."""
    answer_is: Literal["text", "letter", "number_from_0", "number_from_1"] | None = None
    """How a file's answers name the right choice. Unset: in the one way that fits them all, counting from 0."""
    may_drop: list[str] | None = None
    """Fields of a file that are no part of the question, such as `explanation`. Other unread text is refused."""
    delimiter: str | None = None
    """What comes between a file's context and an answer. Unset: a space, unless there is white space already."""
    include_path: UserPath | None = None
    """A folder of your own task files for the harness."""
    num_fewshot: NonNegativeInt | None = None
    """Solved examples in each of the harness's prompts. Unset: the task's."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if not (self.path or self.name):
            raise ValueError("give a file as path, or a task of lm-evaluation-harness as name")
        for key in ("include_path", "num_fewshot") if self.path else ("fields", "answer_is", "may_drop", "delimiter"):
            if getattr(self, key) is not None:
                raise ValueError(f"{key} is for a task {'without' if self.path else 'with'} a path; remove it")
        return self

    @property
    def title(self) -> str:
        return self.name or os.path.basename(self.path or "").lstrip(".").partition(".")[0]


class Validation(Section):
    """Loss on held-out data, and scores on tasks."""

    enable: bool = False
    """Validate during the run and at its end."""
    dataset: str | None = None
    """A separate validation set by name: `c4_validation`."""
    dataset_path: UserPath | None = None
    """A separate validation set: the short form of one `[[validation.sources]]` entry."""
    sources: list[Source] = []
    """Separate validation sets, each reported by name, with the keys of `data.sources` but `weight` and `stream`."""
    fraction: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """Without a separate set, hold out this share of each source's documents. Unset: 0.01, up to 10 million tokens."""
    freq: PositiveInt = 100
    """Steps between validations."""
    steps: int = -1
    """Global batches per validation; -1 takes all of the data."""
    tasks: list[Task] = []
    """Questions that each validation scores by likelihood."""

    @field_validator("steps")
    @classmethod
    def _check_steps(cls, steps: int) -> int:
        if steps < 1 and steps != -1:
            raise ValueError("give 1 or more, or -1 for all of the data")
        return steps

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.fraction and (self.dataset or self.dataset_path or self.sources):
            raise ValueError("fraction holds out training documents, but a separate set is given too; keep one")
        if any(source.weight is not None for source in self.sources):
            raise ValueError("sources take no weight, because every validation token counts once; remove it")
        if any(source.stream for source in self.sources):
            raise ValueError("sources cannot stream, because every validation reads the same text; remove it")
        if len({task.title for task in self.tasks}) < len(self.tasks):
            raise ValueError("two tasks have the same name; give each its own")
        return self
