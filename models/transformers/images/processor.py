"""Whether a run of an image-text type reads images, and where its processor is."""

from contextlib import suppress
from functools import cache
from typing import Any

from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.data.images.sources import has_images
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.sources import training_sources
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.names import CONFIG
from torchtitan_like.models.transformers.library import EXAMPLES, READS_IMAGES

_FILES = ("processor_config.json", "preprocessor_config.json")
_say_once = cache(notice)


def reads_images(config: JobConfig) -> bool:
    """For a new run. One that starts from a run with images has that one's weights, and so its encoder."""
    initial = stored_run_of(config).initial_checkpoint
    if READS_IMAGES in config.model.args:
        return bool(config.model.args[READS_IMAGES])
    if (initial and EXAMPLES in initial.model_args) or has_images(config):
        return True
    for name, source in training_sources(config).items():
        if is_remote(source.path) and source.image_field is None:
            _say_once(
                f"{name} is a URL, which is not searched for images, so the model reads only text; in "
                '[[data.sources]], image_field = "images" reads them, and image_field = "" says that this is meant.'
            )
    return False


def with_images(tokenizer: Any, config: JobConfig) -> Any:
    """Gives the tokenizer the processor that is beside its own files, or else beside the model's."""
    from torchtitan_like.data.images.library import with_processor

    model, start = config.model, config.checkpoint
    places = [model.tokenizer or model.hf_assets_path, start.initial_load_in_hf and start.initial_load_path]
    for place in filter(None, [*places, model.flavor and (model.flavor.removesuffix(CONFIG) or ".")]):
        with suppress(ConfigError):
            if not any(map((files := ModelFiles(str(place))).find, _FILES)):
                continue
            break
    else:
        raise ConfigError(
            f"images need the model's processor, and there is no {_FILES[0]} beside its tokenizer or its {CONFIG}; "
            "set model.tokenizer to a folder or hub id that has one"
        )
    return with_processor(tokenizer, files.place, config)
