"""Direct preference optimization (Rafailov et al., 2023)."""

from typing import Any

import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from torchtitan_like.config import JobConfig
from torchtitan_like.config.section import Section
from torchtitan_like.plugins.contract import Plugin
from torchtitan_like.step.objective.sequences import SequenceLoss, Sequences


class DPOSettings(Section):
    beta: PositiveFloat = 0.1
    """A reward is `beta` times the log of the ratio to the reference. A higher one keeps the model nearer to it."""
    reference: str = "start"
    """A run or a Hugging Face model. `start` means the weights that the run starts from, and `./start` a folder."""


class DPO(Plugin):
    """Trains on pairs of a chosen and a rejected answer."""

    name = "dpo"
    order = 50

    def __init__(self, configurations: dict[str, Any]) -> None:
        super().__init__(configurations)
        self.settings = self.read_table("dpo", DPOSettings)

    def augmentation(self, model: nn.Module, config: JobConfig) -> None:
        config.data.document_masking = config.data.pairs = True

    def main_loss(self) -> SequenceLoss:
        return SequenceLoss(self.of_pairs, self.settings.reference)

    def of_pairs(self, pairs: Sequences) -> dict[str, Tensor]:
        chosen, rejected = (self.settings.beta * (pairs.log_probs - pairs.reference)).unbind(1)
        return {
            "loss": -F.logsigmoid(chosen - rejected),
            "rewards/margin": chosen - rejected,
            "rewards/accuracy": chosen > rejected,
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
        }
