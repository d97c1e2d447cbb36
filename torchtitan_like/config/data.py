"""`[data]` and `[validation]`."""

from pydantic import PositiveFloat, PositiveInt

from torchtitan_like.config.section import Section, UserPath


class Source(Section):
    """One entry of `[[data.sources]]`."""

    path: UserPath
    """A file, folder, glob or URL."""
    weight: PositiveFloat | None = None
    """This source's share of the tokens, relative to the other weights."""
    text_field: str = "text"
    """The field that holds the text."""


class Data(Section):
    """The corpus and its order."""

    sources: list[Source] = []
    """The corpora to mix."""
    shuffle: bool = True
    """Visit the samples in a fresh seeded order each epoch."""
    document_masking: bool = False
    """Keep attention inside each document."""
    cache_folder: UserPath | None = None
    """Where tokenised data is kept."""


class Validation(Section):
    """Loss on held-out data."""

    enable: bool = False
    """Validate during the run and at its end."""
    dataset_path: UserPath | None = None
    """A separate validation set."""
    freq: PositiveInt = 100
    """Steps between validations."""
    steps: int = -1
    """Global batches per validation; -1 takes all of the data."""
