"""From records of preferences to tokens. A pair is stored as two examples in a row, the chosen one first."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from torchtitan_like.data.cache import digest
from torchtitan_like.data.encoding.chat import ChatEncoder, Example
from torchtitan_like.data.reading.pairs import SIDES, both_sides, shared_length
from torchtitan_like.data.reading.records import Record, renamed
from torchtitan_like.data.reading.unpacking import RecordFaults


class _Side(Example):
    @property
    def checksum(self) -> int:
        """The prompt's hash, so that validation holds out both sides and every other pair with that prompt."""
        return zlib.crc32(self.text[: self.answers[0][0]].encode())


def _without_history(pair: list[Example]) -> list[Example]:
    """Fine-tuning trains the answers in a record's `history`. In a pair, they belong to the prompt."""
    shared = shared_length(*(side.text for side in pair))
    earlier = min(sum(end <= shared for _, end in side.answers[:-1]) for side in pair)
    return [side._replace(answers=side.answers[earlier:]) for side in pair]


class PairEncoder(ChatEncoder):
    """As in TRL, all that follows the prompt counts, with whatever the template writes after the stop token."""

    def __init__(self, encoder: Any, names: Mapping[str, str], *settings: Any) -> None:
        super().__init__(encoder, {}, *settings)
        self._pair_names, self.identity = names, digest("pairs", self.identity, names)

    def examples(self, records: Iterable[tuple[int, Record]], faults: RecordFaults) -> Iterator[Example]:
        for line, record in records:
            try:
                sides = both_sides(renamed(record, self._pair_names) if self._pair_names else record)
            except ValueError as error:
                faults.add(line, str(error))
                continue
            pair: list[Example] = []
            for name, side in zip(SIDES, sides, strict=True):
                faults_before = faults.count
                example = next(super().examples([(line, side)], faults), None)
                if faults.count > faults_before:
                    break
                if example is None or not example.answers:
                    faults.add(line, f"its {name!r} has no answer that the model would see")
                    break
                pair.append(_Side(*example))
            else:
                if pair[0].text == pair[1].text:
                    faults.add(line, "'chosen' and 'rejected' are equal once the chat template has written them")
                else:
                    yield from _without_history(pair) if sides[0].get("history") else pair

    def encode(self, examples: list[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Both answers begin at the first token in which either differs from the prompt's own tokens."""
        prompts = [chosen._replace(text=chosen.text[: chosen.answers[0][0]]) for chosen in examples[::2]]
        sides = [ids for ids, _ in super().encode(examples)]
        for (prompt, _), chosen, rejected in zip(super().encode(prompts), sides[::2], sides[1::2], strict=True):
            start = max(1, shared_length(prompt.tolist(), chosen[:-1].tolist(), rejected[:-1].tolist()))
            for ids in (chosen, rejected):
                yield ids, np.arange(len(ids)) >= start
