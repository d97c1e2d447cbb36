"""Starting from a checkpoint of torchtitan's Llama 3, Qwen3 or DeepSeek-V3: its weights, or all of its run."""

import math
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint.dcp import DcpCheckpoint
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.adapter import weights_matching
from torchtitan_like.model.info import added_by_plugins
from torchtitan_like.model.names import local, named_weights, offsets_of
from torchtitan_like.nn.attention import Attention
from torchtitan_like.optim.state import Packed
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location

_THEIR_NAMES = {
    "feed_forward.router.weight": "moe.router.gate.weight",
    "feed_forward.router.expert_bias": "moe.expert_bias",
    "feed_forward.experts.": "moe.experts.",
    "feed_forward.shared.": "moe.shared_experts.",
}
_ONLY_OURS = "router.excess_load"  # Of a balancing loss, which torchtitan does not have.
_NOT_WEIGHTS = ("optimizer.", "train_state.", "lr_scheduler.", "dataloader.")
_MOMENTS = ("exp_avg", "exp_avg_sq")


class TorchtitanStart:
    """Loads a torchtitan checkpoint into a trainer. All ranks use it together."""

    def __init__(self, trainer: TrainState, folder: Location, ranks: Ranks) -> None:
        self.trainer, self.ranks, self.settings = trainer, ranks, trainer.config.checkpoint
        self.saved = DcpCheckpoint(folder)
        self.planned = named_weights([trainer.blueprint])
        self.planned |= dict(trainer.blueprint.named_parameters(remove_duplicate=False))
        self._aliases: dict[int, list[str]] = defaultdict(list)  # Tied weights have two names.
        for name, weight in self.planned.items():
            self._aliases[id(weight)].append(name)

    def load(self) -> set[str]:
        """Returns the names of the weights that this rank loaded."""
        trainer, goes_on = self.trainer, not self.settings.initial_load_model_only
        keys = self._match_weights()
        if goes_on:
            self._take_step()
        weights = {name: weight for name, weight in named_weights(trainer.model_parts).items() if name in keys}
        self.ranks.gather(lambda: self._fill({name: (name, keys[name], each) for name, each in weights.items()}))
        if goes_on and "optimizer" not in self.settings.exclude_from_loading:
            self.ranks.gather(self._load_optimizer)
        taken = f"step {trainer.step}" if goes_on else "the weights (initial_load_model_only = false would take all)"
        notice(f"Starting from {taken} of torchtitan's {self.saved.folder}.")
        return set(weights)

    def _match_weights(self) -> dict[str, str]:
        saved, fresh = self.saved, set(added_by_plugins(self.trainer.blueprint))
        fresh |= weights_matching(self.trainer.blueprint, self.settings.initial_fresh)
        found = {name: self._key(name) for name in self.planned}
        keys = {name: key for name, key in found.items() if key and name not in fresh}
        faults = [f"{name} is missing" for name in found.keys() - keys.keys() - fresh if not name.endswith(_ONLY_OURS)]
        for name, key in keys.items():
            if saved.shapes[key] != self.planned[name].shape:
                faults.append(f"{key} is {list(saved.shapes[key])}, not {list(self.planned[name].shape)}")
        for key in saved.shapes.keys() - found.values():
            # Its Qwen3 has a bias that stays at zero.
            if not key.startswith(_NOT_WEIGHTS) and not (key.endswith("expert_bias") and not saved.value(key).any()):
                faults.append(f"{key} has no place")
        if not faults:
            for one, *others in self._aliases.values():
                if any(self._differ(keys[one], keys[other]) for other in others if {one, other} <= keys.keys()):
                    faults.append(f"{one} is not tied to {others[0]}")
        if faults:
            raise ConfigError(
                f"checkpoint.initial_load_path: torchtitan's {saved.folder} does not fit the model: "
                f"{'; '.join(sorted(faults)[:4])}. Give the model.name, model.flavor and model.args (with vocab_size) "
                "that it was trained with"
            )
        return keys

    def _key(self, name: str, form: str = "{}") -> str | None:
        """Find the checkpoint's key for one of our weights.

        A model that was ported from torchtitan has the same names.
        """
        for alias in (name, *self._aliases[id(self.planned[name])]):
            renamed = (alias.replace(ours, theirs) for ours, theirs in _THEIR_NAMES.items())
            if key := next((key for key in map(form.format, (alias, *renamed)) if key in self.saved), None):
                return key
        return None

    def _differ(self, one: str, other: str) -> bool:
        """Compare two stored tensors by their first row."""
        shape = self.saved.shapes[one]
        return not torch.equal(*(self.saved.read(key, (0,) * len(shape), (1, *shape[1:])) for key in (one, other)))

    def _take_step(self) -> None:
        trainer, training = self.trainer, self.trainer.config.training
        if "train_state.step" not in self.saved:
            raise ConfigError(
                f"{self.saved.folder} holds only weights, as torchtitan's last checkpoint does; give an earlier one, "
                "or leave checkpoint.initial_load_model_only = true"
            )
        trainer.step = int(self.saved.value("train_state.step"))
        if not 0 <= trainer.step < training.steps:
            raise ConfigError(
                f"training.steps = {training.steps} leaves nothing to train after step {trainer.step} of "
                f"{self.saved.folder}; raise it"
            )
        trainer.tokens = training.cost_after(trainer.step)  # torchtitan stores one rank's count.
        if "lr_scheduler" not in self.settings.exclude_from_loading:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About stepping a scheduler before its optimizer.
                for _ in range(trainer.step):
                    trainer.lr_schedulers.step()
        if start_after := getattr(trainer.dataloader, "start_after", None):
            start_after(trainer.step)
        notice("torchtitan's position in the data is not carried over, so some text may be seen again.")

    def _load_optimizer(self) -> None:
        state, packed, sources = self.trainer.optimizer_state, Packed(), {}
        for name, (_, group) in state.holders().items():
            keys = {part: self._key(name, f"optimizer.state.{{}}.{part}") for part in (*_MOMENTS, "step")}
            if not all(keys.values()) or not ("betas" in group or group.get("name") in ("Adam", "AdamW")):
                raise ConfigError(
                    f"{self.saved.folder} and this run do not both have Adam's state for {name}; set optimizer.name = "
                    '"AdamW", or start it afresh with --checkpoint.exclude_from_loading optimizer'
                )
            for part, key in keys.items():
                shape = self.planned[name].shape if part in _MOMENTS else ()
                packed.tensors[f"{name}/{part}"] = torch.empty(shape, device="meta")
                sources[f"{name}/{part}"] = name, str(key)
        self._fill({label: (*sources[label], target) for label, target in state.unpack(packed).items()})
        self._compare_settings({name: group for name, (_, group) in state.holders().items()})

    def _compare_settings(self, groups: dict[str, dict[str, Any]]) -> None:
        """Report the optimizer settings that differ from torchtitan's. Ours hold, as on any resume."""
        changed = {}
        for name in [*groups][:8]:  # Enough for a matrix and a norm.
            for setting in ("lr", "betas", "eps", "weight_decay"):
                if key := self._key(name, f"optimizer.param_groups.{{}}.{setting}"):
                    group = {"betas": (groups[name].get("beta1"), groups[name].get("beta2"))} | groups[name]
                    values = self.saved.value(key), group[setting]
                    theirs, ours = (torch.tensor(each).flatten().tolist() for each in values)
                    if not all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(theirs, ours, strict=True)):
                        changed[setting] = f"{setting} of {name} from {values[0]} to {values[1]}"
        if changed:
            decay = ' torchtitan decays every weight, as [[optimizer.groups]] with pattern = "*" can.'
            advice = decay if "weight_decay" in changed else ""
            notice(f"Changed since torchtitan's run: {'; '.join(changed.values())}.{advice}")

    @torch.no_grad()
    def _fill(self, wanted: dict[str, tuple[str, str, Tensor]]) -> None:
        """Fill targets, each given as (our weight's name, their key, tensor).

        A rank reads only what its shards need.
        """
        offsets = offsets_of({label: target for label, (*_, target) in wanted.items()})
        for label, (name, key, target) in wanted.items():
            if self.saved.shapes.get(key, ()) != target.shape:
                raise ConfigError(f"{key} in {self.saved.folder} does not have the shape of {name}")
            part = local(target.detach())
            if not part.ndim:
                part.fill_(float(self.saved.value(key)))
            elif part.numel():
                first, *others = offsets[label]
                rows = self._their_rows(name)[first : first + len(part)]
                low, high = int(rows.min()), int(rows.max()) + 1
                part.copy_(self.saved.read(key, (low, *others), (high - low, *part.shape[1:]))[rows - low])

    def _their_rows(self, name: str) -> Tensor:
        """Map our rows to torchtitan's.

        Its Llama rotates neighbouring features of a head, and ours feature i with i + half. Its Qwen3 does as ours.
        """
        rows, path = torch.arange(len(self.planned[name]), device="cpu"), name.split(".")
        if path[-2:] not in (["wq", "weight"], ["wk", "weight"]):
            return rows
        attention = self.trainer.blueprint.get_submodule(".".join(path[:-2]))
        if not isinstance(attention, Attention) or ".".join([*path[:-2], "q_norm.weight"]) in self.saved:
            return rows
        return rows.view(-1, self.trainer.model_args.head_dim // 2, 2).mT.flatten()
