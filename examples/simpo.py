"""Another loss for pairs: SimPO (Meng et al., 2024), which divides by each answer's length and has no reference.

torchtitan-like train debug --job.imports examples/simpo.py --plugins.simpo --training.dataset_path pairs.jsonl
"""

import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like import JobConfig, Plugin, SequenceLoss, Sequences, register_plugin


def simpo(pairs: Sequences) -> dict[str, Tensor]:
    chosen, rejected = (2.0 * pairs.log_probs / pairs.lengths).unbind(1)
    return {"loss": -F.logsigmoid(chosen - rejected - 1.0), "rewards/margin": chosen - rejected}


class SimPO(Plugin):
    def augmentation(self, model: nn.Module, config: JobConfig) -> None:
        config.data.document_masking = config.data.pairs = True

    def main_loss(self) -> SequenceLoss:
        return SequenceLoss(simpo)


register_plugin(SimPO, "simpo")
