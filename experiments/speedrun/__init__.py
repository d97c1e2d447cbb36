"""The quickest way to a low loss that we have found for small byte-level runs; see train_configs/speedrun.toml."""

from torchtitan_like.experiments.speedrun.model import Speedrun, SpeedrunArgs
from torchtitan_like.train_spec import TrainSpec

FLAVORS = {
    "small": SpeedrunArgs(dim=128, n_layers=3, n_heads=4),
    "tiny": SpeedrunArgs(dim=96, n_layers=1, n_heads=3),
}


def get_train_spec() -> TrainSpec:
    return TrainSpec(model_cls=Speedrun, model_args=FLAVORS)
