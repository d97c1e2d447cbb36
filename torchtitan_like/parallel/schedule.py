"""Builds torch's pipeline schedule around this rank's parts. Importing it is slow, so only a pipeline does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed import pipelining

from torchtitan_like.runtime.torch_private.collectives import mend_older_stage

Forward = Callable[[int, int, Tensor | None], Tensor]
"""`forward(stage, number, received)` runs a stage on the microbatch of that number, and returns what to send on."""


class TorchStage(pipelining.PipelineStage):
    """torch would call the module with slices of tensors. This calls a `Forward`, which has the whole microbatch.

    A schedule hands its stages nothing but tensors, so the function waits in an attribute while the schedule runs.
    """

    _forward: Forward | None = None
    _number = 0

    def __init__(self, *args: Any, whole_backward: bool, **options: Any) -> None:
        # Given a `dw_builder`, torch takes the backward pass whole, and calls what that built for the weights' part.
        if whole_backward:
            options["dw_builder"] = lambda: lambda: None
        super().__init__(*args, **options)
        mend_older_stage(self)

    @contextmanager
    def calling(self, forward: Forward) -> Iterator[None]:
        self._forward = forward
        try:
            yield
        finally:
            self._forward = None

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._number = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Tensor:
        assert self._forward is not None
        return self._forward(self.stage_index, self._number, None if self.is_first else args[0])

    # Where a V turns, torch hands a gradient from stage to stage even in `eval`, and fails for lack of one.
    def get_local_bwd_output(self, *args: Any) -> Any:
        return super().get_local_bwd_output(*args) if self.has_backward else None

    def set_local_bwd_input(self, *args: Any) -> None:
        if self.has_backward:
            super().set_local_bwd_input(*args)


def build_schedule(name: str, stages: Sequence[TorchStage], microbatches: int) -> Any:
    """The last stage's output is the loss already, and has its scale."""
    return getattr(pipelining, f"Schedule{name}")(
        stages[0] if name in ("GPipe", "1F1B") else list(stages),
        microbatches,
        loss_fn=lambda loss, _: loss.clone(),
        scale_grads=False,
    )
