"""The attention that all blocks of one forward pass share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.nn.attend import Attend, AttendInChunks, Mask
from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.nn.sequence import SequenceSplit, SequenceView
from torchtitan_like.nn.split_attention import SplitAttention


class Masking(nn.Module):
    """Makes a pass's `context.attend`. It builds the masks of `windows` once a pass, and any other for each call."""

    context_split: SequenceSplit | None = None
    """Set by context parallel."""
    tensor_split: SequenceSplit | None = None
    """Set by tensor parallel."""

    def __init__(self, causal: bool = True, windows: Iterable[int | None] = (None,)) -> None:
        super().__init__()
        self.causal, self.windows = causal, tuple(dict.fromkeys(windows))

    def forward(self, tokens: Tensor, document_ids: Tensor | None = None, past: int = 0) -> Callable[..., Tensor]:
        """Returns the attention for queries at `tokens`, which come after `past` cached keys."""
        if self.context_split and document_ids is not None:
            document_ids = self.context_split.gather(document_ids)
        sequence = SequenceView(tokens.shape[1], document_ids, self.context_split, self.tensor_split)
        attend = PassAttention(self, sequence, past, tokens.device)
        attend.by_window = {window: attend.plan(window) for window in self.windows}
        return attend

    def build(
        self, queries: range, n_keys: int, document_ids: Tensor | None, device: torch.device, window: int | None = None
    ) -> Attend:
        """For the queries at some indices of the keys. Override this for another mask, which every layout then uses."""
        keys = range(0 if window is None else max(0, queries.start - window + 1), n_keys)
        return kernels_for(device).attention(Mask(queries, keys, self.causal, window, document_ids), device)


@dataclass
class PassAttention:
    """This is `context.attend`."""

    masking: Masking
    sequence: SequenceView
    past: int
    device: torch.device
    by_window: dict[int | None, Callable[..., Tensor]] = field(default_factory=dict)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
        gathered: bool = False,
    ) -> Tensor:
        """A query sees `window` keys, its own included. `sinks` [heads] are further scores in each softmax.

        `gathered` says that the keys and values are those of the whole sequence already.
        """
        width = v.shape[-1]
        if (split := self.sequence.context_split) and not gathered:
            is_plain = self.is_plain_causal and window is None and sinks is None
            if is_plain and split.attends_in_parts and kernels_for(self.device).has_parts(q, v):
                return SplitAttention.apply(q.to(v.dtype), k.to(v.dtype), v, scale, split)
            k, v = split.gather(torch.cat([k, v], dim=-1)).split([k.shape[-1], width], dim=-1)
        padding = kernels_for(self.device).value_width(k, v) - width
        attend = self.by_window[window] if window in self.by_window else self.plan(window)
        out = attend(
            q, k, F.pad(v, (0, padding)) if padding else v, scale, **({} if sinks is None else {"sinks": sinks})
        )
        return out[..., :width] if padding else out

    @property
    def is_plain_causal(self) -> bool:
        return self.masking.causal and self.sequence.document_ids is None and type(self.masking).build is Masking.build

    def plan(self, window: int | None) -> Callable[..., Tensor]:
        masking, ids, split = self.masking, self.sequence.document_ids, self.sequence.context_split or SequenceSplit()
        length, options = self.sequence.length * split.size, {} if window is None else {"window": window}
        chunks: list[tuple[int, Callable[..., Tensor]]] = []
        for own in split.ranges(length):
            queries = range(self.past + own.start, self.past + own.stop)
            mask = Mask(
                queries, range(queries.stop if masking.causal else self.past + length), masking.causal, window, ids
            )
            if type(masking).build is Masking.build and (whole := kernels_for(self.device).any_attention(mask)):
                chunks.append((mask.keys.stop, whole))
                continue
            count = kernels_for(self.device).query_chunks(len(own), window, ids is not None)
            size = len(own) // count if masking.causal and not self.past else len(own)
            for start in range(queries.start, queries.stop, size):
                end = start + size if masking.causal else self.past + length
                chunks.append((end, masking.build(range(start, start + size), end, ids, self.device, **options)))
        return AttendInChunks(chunks) if len(chunks) > 1 else chunks[0][1]
