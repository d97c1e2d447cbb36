"""Putting a verified checkpoint into a trainer."""

import json
import warnings
from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.checkpoint import changes, keys
from torchtitan_like.checkpoint.capture import capture, split_tensors, weight_tensors
from torchtitan_like.checkpoint.codec import decode
from torchtitan_like.checkpoint.manifest import DamagedError
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.checkpoint.tensor_file import raw_bytes
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.adapter import resized, vocabulary_dim, weights_matching
from torchtitan_like.model.info import added_by_plugins
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import named_weights
from torchtitan_like.optim.schedule import LRSchedulersContainer
from torchtitan_like.optim.state import Packed
from torchtitan_like.runtime.ranks import Ranks


class Restorer:
    """Each public method is a collective, and returns the names of the weights that this rank loaded."""

    def __init__(self, trainer: TrainState, saved: SavedCheckpoint, ranks: Ranks, is_own: bool) -> None:
        self.trainer, self.saved, self.ranks, self.is_own = trainer, saved, ranks, is_own
        self.now = capture(trainer, weights_only=True)[1]

    def weights(self) -> set[str]:
        """Start a new run from the weights. `resolve` has checked that its tokenizer goes with them."""
        trainer, saved = self.trainer, self.saved
        now = self.now.model_copy(update={"tokenizer": saved.run.tokenizer})
        fresh = weights_matching(trainer.blueprint, trainer.config.checkpoint.initial_fresh)
        self._refuse(changes.conflicts(saved.run, now, same_model=False, same_optimizer=False))
        sizes = saved.run.model_args.get("vocab_size"), now.model_args.get("vocab_size")
        resizable = {
            name: weight
            for name, weight in named_weights(trainer.model_parts).items()
            if keys.WEIGHTS + name in saved.index and name not in fresh
            if vocabulary_dim(saved.shape(keys.WEIGHTS + name), weight.shape, sizes) is not None
        }
        passed_over = {keys.WEIGHTS + name for name in (*fresh, *resizable)}
        loaded = self._load_weights(_added_by_plugins(trainer), passed_over) | set(resizable)
        with torch.no_grad():
            for name, weight in resizable.items():
                copy_shard(weight, resized(saved.read_weight(name), weight.shape))
        if changed := changes.changed_model_args(self.saved.run, self.now):
            notice(f"Changed since those weights were trained: {'; '.join(changed)}.")
        return loaded

    def everything(self) -> set[str]:
        """Restore the whole state, to go on from the checkpoint's step in its own run or in a branch."""
        trainer, run, is_own = self.trainer, self.saved.run, self.is_own
        has_steps_left = run.step < trainer.config.training.steps
        if run.weights_only and has_steps_left:
            raise ConfigError(
                f"{self.saved.location} holds only weights (checkpoint.last_save_model_only), so training cannot go on "
                "from it; use an earlier step (checkpoint.load_step), or start a new run from its weights"
            )
        # Apply `exclude_from_loading` only once: not again to a checkpoint that was saved under it.
        done = (is_own and run.setting("checkpoint", "exclude_from_loading")) or []
        afresh = [part for part in trainer.config.checkpoint.exclude_from_loading if part not in done]
        self._refuse(changes.conflicts(run, self.now, same_model=is_own, same_optimizer="optimizer" not in afresh))
        go_on_from = getattr(trainer.dataloader, "go_on_from", None)  # Ours, which a branch may change.
        if (
            "dataloader" in afresh
            and not (run.dataloader_ranks or go_on_from)
            and trainer.config.training.batch_size_schedule
        ):
            raise ConfigError(
                "checkpoint.exclude_from_loading = dataloader would restart training.batch_size_schedule for the "
                "data but not for the run; remove one of them"
            )
        trainer.step, trainer.tokens = run.step, run.tokens
        if go_on_from and not run.weights_only:
            self.ranks.gather(lambda: go_on_from(run, is_own))
        elif not run.weights_only and "dataloader" not in afresh:
            self.ranks.gather(lambda: self._load_dataloader(has_steps_left))
        loaded = self._load_weights(optional=set() if is_own else _added_by_plugins(trainer))
        if not run.weights_only:
            parts = {"optimizer": self._load_optimizers, "lr_scheduler": self._load_schedulers}
            self.ranks.gather(lambda: [load() for part, load in parts.items() if part not in afresh])
            self._load_callbacks()
        if not has_steps_left:
            changes.refuse_changes_to_finished(run, self.now, trainer.config)
        if afresh:
            notice(f"Starting afresh, as checkpoint.exclude_from_loading asks: {', '.join(afresh)}.")
        if changed := changes.changed_settings(run, self.now):
            notice(f"Changed since step {run.step}: {'; '.join(changed)}.")
        return loaded

    def _refuse(self, faults: list[str]) -> None:
        if faults:
            more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
            raise ConfigError(
                f"{self.saved.location} does not fit this run. Changed: {'; '.join(faults[:4])}{more}. "
                f"Undo the change, or {self._other_way(faults)}"
            )

    def _other_way(self, faults: list[str]) -> str:
        if self.is_own:
            return f"start {changes.another_run(self.trainer.config)}"
        if any(".lora_" in fault for fault in faults):
            return "`export` that run, which merges its adapters, and start from the export"
        return "name the weights that should start anew in checkpoint.initial_fresh, or enlarge that run with `grow`"

    def _unclaimed(self, prefix: str, claimed: dict[str, Tensor]) -> list[str]:
        """List the saved tensors under a prefix that no rank has a place for."""
        stored = [prefix + name for name in self.saved.names_under(prefix)]
        taken = self.ranks.anywhere([key in claimed for key in stored])
        return [key for key, is_taken in zip(stored, taken, strict=True) if not is_taken]

    def _fill(self, targets: dict[str, Tensor], faults: list[str]) -> None:
        for key, target in targets.items():
            if key not in self.saved.index:
                faults.append(f"{key} is new")
            elif self.saved.shape(key) != target.shape:
                faults.append(f"the shape of {key} from {list(self.saved.shape(key))} to {list(target.shape)}")
        self.ranks.gather(lambda: self._refuse(faults))
        self.ranks.gather(lambda: self.saved.load(targets))

    def _load_weights(self, optional: set[str], passed_over: Set[str] = frozenset()) -> set[str]:
        weights = weight_tensors(self.trainer)
        targets = {key: weight for key, weight in weights.items() if key in self.saved.index or key not in optional}
        gone = [f"{key} is gone" for key in self._unclaimed(keys.WEIGHTS, targets)]
        targets = {key: weight for key, weight in targets.items() if key not in passed_over}
        self._fill(targets, gone)
        return {key.removeprefix(keys.WEIGHTS) for key in targets}

    def _read_json(self, key: str) -> Any:
        try:
            return decode(json.loads(bytes(raw_bytes(self.saved.read(key)))))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise DamagedError(f"{key} in {self.saved.location} is not JSON") from None

    def _load_dataloader(self, is_needed: bool) -> None:
        run, dims = self.saved.run, self.trainer.parallel_dims
        if not run.dataloader_ranks:
            self.trainer.dataloader.load_state_dict(decode(run.dataloader))
        elif run.dataloader_ranks == dims.size("batch"):
            self.trainer.dataloader.load_state_dict(self._read_json(f"{keys.DATALOADER_JSON}{dims.index('batch')}"))
        elif is_needed:
            raise ConfigError(
                f"the spec's dataloader keeps a state per data rank, which cannot follow the change from "
                f"{run.dataloader_ranks} to {dims.size('batch')} data ranks; resume on {run.dataloader_ranks}, "
                "or start the data over with --checkpoint.exclude_from_loading dataloader"
            )

    def _load_optimizers(self) -> None:
        saved, packed = self.saved, Packed()
        for name in saved.names_under(keys.OPTIMIZER):
            key = keys.OPTIMIZER + name
            packed.tensors[name] = torch.empty(saved.shape(key), dtype=saved.dtype(key), device="meta")
        for name in saved.names_under(keys.OPTIMIZER_JSON):
            packed.values[name] = self._read_json(keys.OPTIMIZER_JSON + name)
        targets = self.trainer.optimizer_state.unpack(packed)
        saved.load({keys.OPTIMIZER + name: target for name, target in targets.items()})

    def _load_schedulers(self) -> None:
        schedulers, run = self.trainer.lr_schedulers, self.saved.run
        if not isinstance(schedulers, LRSchedulersContainer):
            # Loading one of torch's schedulers leaves the optimizer at the first step's rate, so replay the steps.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About stepping a scheduler before its optimizer.
                for _ in range(run.step):
                    schedulers.step()
            # Its state would also bring back the old settings, and the groups of the first pipeline stage.
            stages = {each.setting("parallelism", "pipeline_parallel_degree") for each in (run, self.now)}
            if stages != {1} or changes.changed_settings(run, self.now):
                return
        schedulers.load_state_dict(decode(run.lr_scheduler))

    def _load_callbacks(self) -> None:
        stored = {*self.saved.run.callbacks, *(keys.split(key)[0] for key in self.saved.names_under(keys.CALLBACKS))}
        for callback in self.trainer.callbacks:
            if callback.name in stored:
                self._load_callback(callback)
            elif callback.state_dict():
                notice(f"The checkpoint has no state for {callback.name}, which starts afresh.")
        for name in sorted(stored - {callback.name for callback in self.trainer.callbacks}):
            notice(f"The checkpoint's state for {name} is not used: this run has no such callback.")

    def _load_callback(self, callback: Callback) -> None:
        """Tensors that the callback offers are filled in place; any that no rank offers are given whole."""
        prefix = keys.callback_prefix(callback.name)
        tensors = {prefix + key: tensor for key, tensor in split_tensors(callback.state_dict())[0].items()}
        self._fill(tensors, [])
        tensors |= {key: self.saved.read(key) for key in self._unclaimed(prefix, tensors)}
        state = decode(self.saved.run.callbacks.get(callback.name, {}))
        for key, tensor in tensors.items():
            *path, last = keys.split(key.removeprefix(prefix))
            table = state
            for part in path:
                table = table.setdefault(part, {})
            table[last] = tensor
        callback.load_state_dict(state)


def _added_by_plugins(trainer: TrainState) -> set[str]:
    return {keys.WEIGHTS + name for part in trainer.model_parts for name in added_by_plugins(part)}
