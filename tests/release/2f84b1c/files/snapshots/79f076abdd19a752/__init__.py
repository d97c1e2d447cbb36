"""The my_model family: its sizes, and how it is trained."""

from torchtitan_like import TrainSpec, register_train_spec

from .model import MyModelArgs, MyModelModel

FLAVORS = {
    "debugmodel": MyModelArgs(dim=128, n_layers=4, n_heads=4),
    "small": MyModelArgs(dim=768, n_layers=12, n_heads=12, ffn_dim=2048),
}


def get_train_spec() -> TrainSpec:
    """Every other field, such as build_loss_fn or build_dataloader_fn, has a default that may be replaced here."""
    return TrainSpec(model_cls=MyModelModel, model_args=FLAVORS)


register_train_spec("my_model", get_train_spec())
