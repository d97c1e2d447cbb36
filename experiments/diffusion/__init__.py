"""A masked-diffusion language model. Its attention, noise, loss and sampler all come in through the spec."""

from functools import partial

from torchtitan_like.data import build_dataloader
from torchtitan_like.experiments.diffusion.model import DiffusionArgs, MaskedDiffusion
from torchtitan_like.experiments.diffusion.objective import build_denoising_loss, mask_tokens
from torchtitan_like.step.validation import build_validator
from torchtitan_like.train_spec import TrainSpec

FLAVORS = {
    "debugmodel": DiffusionArgs(dim=128, n_layers=4, n_heads=4),
    "8B": DiffusionArgs(  # The shape of LLaDA 8B.
        dim=4096, n_layers=32, n_heads=32, ffn_dim=12_288, vocab_size=126_464, rope_theta=5e5, sample_context=4064
    ),
}


def get_train_spec() -> TrainSpec:
    return TrainSpec(
        model_cls=MaskedDiffusion,
        model_args=FLAVORS,
        build_dataloader_fn=partial(build_dataloader, transform=mask_tokens),
        build_validator_fn=partial(build_validator, transform=mask_tokens),
        build_loss_fn=build_denoising_loss,
    )
