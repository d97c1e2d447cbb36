"""A prompt with images, written and processed as in training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from torchtitan_like.data.images.encoding import ImageEncoder, Size
from torchtitan_like.data.images.files import decode, fetch_image
from torchtitan_like.data.images.processor import IMAGE
from torchtitan_like.errors import ConfigError


class ImagePrompt(NamedTuple):
    ids: list[int]
    token_inputs: dict[str, Tensor]
    image_inputs: dict[str, Tensor]


def image_prompt(tokenizer: Any, text: str, paths: Sequence[str], chat: bool) -> ImagePrompt:
    """The images go where the text has `<image>`, or else before it. A URL that the user has typed is downloaded."""
    try:
        return _prompt(tokenizer, text, [decode(fetch_image(path, "", may_download=True)) for path in paths], chat)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"--image: {str(error).partition(' (image_folder')[0]}") from None


def made_up(tokenizer: Any, sizes: Sequence[Size]) -> ImagePrompt:
    """Return the placeholders of some gradients, with a letter between two of them and no BOS."""
    ramp = Image.linear_gradient("L")
    bands = [ramp, ramp.rotate(90), Image.radial_gradient("L")]
    images = [Image.merge("RGB", bands[n % 3 :] + bands[: n % 3]).resize(size) for n, size in enumerate(sizes)]
    ids, token_inputs, image_inputs = _prompt(tokenizer, "a".join([IMAGE] * len(sizes)), images, chat=False)
    first = len(tokenizer.start_ids)
    return ImagePrompt(ids[first:], {key: value[first:] for key, value in token_inputs.items()}, image_inputs)


def take_images_alike(one: Any, other: Any) -> bool:
    """Whether two tokenizers make as many tokens, and the same inputs, of a made-up image."""

    def given(tokenizer: Any) -> tuple[int, dict[str, Any]]:
        ids, token_inputs, image_inputs = made_up(tokenizer, [(300, 200)])
        return len(ids), {name: (x.shape, x.numpy().tobytes()) for name, x in (token_inputs | image_inputs).items()}

    return given(one) == given(other)


def _prompt(tokenizer: Any, text: str, images: Sequence[Image.Image], chat: bool) -> ImagePrompt:
    encoder = ImageEncoder(tokenizer)
    tokens, _, spans = encoder.prompt_with(text, [image.size for image in images], chat)
    pixels = encoder.processor.image_inputs(images) if images else {}
    return ImagePrompt(tokens.tolist(), encoder.processor.token_inputs(tokens, spans), pixels)
