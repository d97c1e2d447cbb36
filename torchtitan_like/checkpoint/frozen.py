"""Weights that are not trained are written once, and later checkpoints refer to them."""

import secrets
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torchtitan_like.checkpoint import keys
from torchtitan_like.checkpoint.manifest import DamagedError, Frozen, SavedState
from torchtitan_like.checkpoint.reader import SavedCheckpoint, open_together
from torchtitan_like.checkpoint.writer import Stager, Writer
from torchtitan_like.console import notice
from torchtitan_like.model.names import local
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location


class FrozenWeights:
    """Saves frozen weights once. A callback may still change one, so each save compares their checksums."""

    def __init__(self, root: Location, ranks: Ranks, stager: Stager) -> None:
        self._root, self._ranks, self._stager = root, ranks, stager
        self._stored: Frozen | None = None
        self._sums: dict[str, int] = {}
        self._first_step = 0
        self._files: object = None  # On rank 0: what the folder held when it was last known to be good.

    def adopt(self, saved: SavedCheckpoint, weights: dict[str, Tensor]) -> None:
        """Go on using the folder of the checkpoint that `weights` were just loaded from."""
        self._stored = saved.run.frozen
        self._sums = {key: _bit_sum(weight) for key, weight in weights.items() if key not in saved.manifest.tensors}
        if self._stored:
            self._first_step = saved.frozen_step
            self._ranks.first(self._has_changed)

    def leave_out(self, tensors: dict[str, Tensor], run: SavedState) -> dict[str, Tensor]:
        """Return the tensors that this checkpoint must hold itself, and make `run` refer to the frozen ones."""
        if self._stored is None:
            weights = {key: tensor for key, tensor in tensors.items() if key.startswith(keys.WEIGHTS)}
            frozen = {key: w for key, w in weights.items() if isinstance(w, nn.Parameter) and not w.requires_grad}
            if not self._ranks.anywhere([bool(frozen)])[0]:
                return tensors
            name = self._ranks.first(lambda: f"frozen-{secrets.token_hex(4)}")
            self._first_step = run.step
            self._write(name, frozen)
            self._sums = {key: _bit_sum(weight) for key, weight in frozen.items()}
        elif self._ranks.anywhere([any(_bit_sum(tensors[key]) != old for key, old in self._sums.items())])[0]:
            return tensors
        elif self._ranks.first(self._has_changed) and not self._loads(self._stored):
            # Under the same name, so that earlier checkpoints load again too, if the layout is still theirs.
            notice(f"{self._root / self._stored.folder} is gone or damaged; writing it again.")
            self._write(self._stored.folder, {key: tensors[key] for key in self._sums})
        run.frozen = self._stored
        return {key: tensor for key, tensor in tensors.items() if key not in self._sums}

    def _write(self, name: str, frozen: Mapping[str, Tensor]) -> None:
        self._files = None
        checksum = Writer(self._ranks).write(
            self._root / name, self._stager.view(frozen), SavedState(step=self._first_step)
        )
        self._stored = Frozen(folder=name, checksum=checksum)
        self._ranks.first(self._has_changed)

    def _has_changed(self) -> bool:
        before, self._files = self._files, self._stored and (self._root / self._stored.folder).files()
        return self._files != before

    def _loads(self, stored: Frozen) -> bool:
        try:
            return open_together(self._root / stored.folder, self._ranks).manifest.checksum == stored.checksum
        except DamagedError:
            return False


def _bit_sum(weight: Tensor) -> int:
    """Add up a weight's bits as integers, which is exact and can be done on its device."""
    part = local(weight.detach()).reshape(-1)
    word = {1: torch.int8, 2: torch.int16}.get(part.element_size(), torch.int32)
    return int(part.view(word).sum(dtype=torch.int32)) if part.numel() else 0
