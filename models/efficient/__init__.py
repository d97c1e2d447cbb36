"""The model of the config `efficient`, which reaches a Llama's loss in less time. See docs/recipe.md."""

from torchtitan_like.models.efficient.model import Efficient, EfficientArgs
from torchtitan_like.train_spec import TrainSpec

FLAVORS = {"small": EfficientArgs(dim=96, n_layers=3, n_heads=4)}


def get_train_spec() -> TrainSpec:
    return TrainSpec(model_cls=Efficient, model_args=FLAVORS)
