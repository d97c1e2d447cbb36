"""Any causal language model or image-text model of `transformers`. See docs/transformers.md."""

from torchtitan_like.errors import require_extra
from torchtitan_like.train_spec import TrainSpec


def get_train_spec() -> TrainSpec:
    require_extra("transformers", "hf", 'model.name = "transformers"')
    from torchtitan_like.models.transformers.args import build_args, build_processor
    from torchtitan_like.models.transformers.hf import TransformersAdapter
    from torchtitan_like.models.transformers.model import TransformersModel

    return TrainSpec(
        TransformersModel,
        {},
        build_tokenizer_fn=build_processor,
        state_dict_adapter=TransformersAdapter,
        build_args_fn=build_args,
    )
