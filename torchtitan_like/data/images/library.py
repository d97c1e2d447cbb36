"""The `ImageProcessor` of a `transformers` model. It calls the library's own processor, and knows no model by name."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtitan_like.config import JobConfig
from torchtitan_like.data.cache import digest
from torchtitan_like.data.encoding.chat_template import ChatTemplate, with_defaults
from torchtitan_like.data.encoding.tokenizer import NAMED_TEMPLATES, any_of
from torchtitan_like.data.images.processor import Span
from torchtitan_like.errors import ConfigError, require_extra
from torchtitan_like.runtime.retry import first_line

_TRIAL_SIZES = [(300, 200), (120, 260)]
_CRUDE = {"do_rescale": False, "do_normalize": False, "resample": 0}
"""With these, a processor is several times as fast where only an image's tokens are wanted."""
_MOST_ELONGATED = 200
"""Many processors scale the shorter side to a fixed length, which for a thin line would take all memory."""


def with_processor(tokenizer: Any, processor: Any, config: JobConfig) -> Any:
    """Give a tokenizer the images and the chat template of a processor, or of the one in a folder or on the hub."""
    require_extra("PIL", "images", "reading images")
    if isinstance(processor, str | os.PathLike):
        processor = load_processor(str(processor))
    tokenizer.images = LibraryProcessor(processor, tokenizer)
    if (templates := _templates_of(processor)) and not config.data.chat_template:
        variables = config.data.chat_template_kwargs or {}
        templates = {name: with_defaults(template, variables) for name, template in templates.items()}
        tokenizer.settings.pop(NAMED_TEMPLATES, None)
        tokenizer.settings["chat_template"] = templates.pop("default", None)
        tokenizer.settings |= {NAMED_TEMPLATES: templates} if templates else {}
    return tokenizer


def _templates_of(processor: Any) -> dict[str, str]:
    template = processor.chat_template
    return {"default": template} if isinstance(template, str) else dict(template or {})


class NoVideo(dict[str, Any]):
    """It stands in for a processor's `video_processor`. The real ones need torchvision, which images do not."""

    _auto_class = num_frames = fps = None
    model_input_names: list[str] = []


@contextmanager
def without_video() -> Iterator[NoVideo]:
    """Yield a stand-in, which the processors that are made meanwhile accept."""
    from transformers import ProcessorMixin

    check = ProcessorMixin.check_argument_for_proper_class

    def check_unless_video(processor: Any, name: str, value: Any) -> Any:
        return None if isinstance(value, NoVideo) else check(processor, name, value)

    ProcessorMixin.check_argument_for_proper_class = check_unless_video
    try:
        yield NoVideo()
    finally:
        ProcessorMixin.check_argument_for_proper_class = check


@contextmanager
def _loading_no_video() -> Iterator[None]:
    """Loading gives the stand-in. An argument of `from_pretrained` would do, but transformers 5.17 ignores it."""
    from transformers.models.auto.video_processing_auto import AutoVideoProcessor

    load = vars(AutoVideoProcessor)["from_pretrained"]
    with without_video() as stand_in:
        AutoVideoProcessor.from_pretrained = lambda *_, **__: stand_in
        try:
            yield
        finally:
            AutoVideoProcessor.from_pretrained = load


def load_processor(place: str) -> Any:
    import transformers

    try:
        with nullcontext() if transformers.utils.is_torchvision_available() else _loading_no_video():
            processor = transformers.AutoProcessor.from_pretrained(place, trust_remote_code=False)
    except Exception as error:  # The library raises many kinds, also for a package that one processor needs.
        raise ConfigError(f"the processor of {place} cannot be loaded: {first_line(error)}") from None
    if not hasattr(processor, "image_processor"):
        raise ConfigError(f"{place} has no processor for images; set model.tokenizer to a folder or hub id that has")
    return processor


class LibraryProcessor:
    """Making it refuses a processor whose result is not its placeholders put into the text, one image at a time."""

    def __init__(self, processor: Any, tokenizer: Any) -> None:
        self.processor, self._tokenizer = processor, tokenizer
        self.marker = str(getattr(processor, "image_token", None) or "")
        self._placeholders: dict[tuple[int, int], str] = {}
        self._crude: dict[str, Any] = {}
        self._text_keys, self._type_keys = ["input_ids"], list[str]()
        try:
            self._try(tokenizer)
        except Exception as error:  # Processors fail in many ways on what they were not written for.
            raise ConfigError(f"{type(processor).__name__} cannot be used for images: {first_line(error)}") from error
        by_default = self._call(self.marker, [_blank(_TRIAL_SIZES[0])], **self._crude)["input_ids"][0].tolist()
        self.starts_chats = by_default[: len(tokenizer.start_ids)] == tokenizer.start_ids

    def _try(self, tokenizer: Any) -> None:
        """Compare our tokens for a text with two images with the processor's, and learn which inputs it gives."""
        if not self.marker:
            raise ValueError("it has no image_token to mark an image's place with")
        if self.marker not in tokenizer.added_tokens:
            raise ValueError(f"model.tokenizer lacks its token {self.marker}")
        with suppress(Exception):  # Not every processor takes them. The comparison below covers those that do.
            self._call(self.marker, [_blank(_TRIAL_SIZES[0])], **_CRUDE)
            self._crude = _CRUDE
        first, second = (self.placeholder(*size) for size in _TRIAL_SIZES)
        text, images = "One {} and\n{}two.", list(map(_blank, _TRIAL_SIZES))
        theirs = self._call(text.format(self.marker, self.marker), images, add_special_tokens=False)
        ids = theirs["input_ids"]
        if ids[0].tolist() != list(tokenizer.encode_with_specials([text.format(first, second)])[0]):
            raise ValueError("its tokens are not those of model.tokenizer for the text with each image's placeholder")
        for key, value in theirs.items():
            if not isinstance(value, Tensor):
                raise ValueError(f"its {key} is no tensor")
            if key == "input_ids" or value.shape[:2] != ids.shape:
                continue
            self._text_keys.append(key)
            if (value == int(key == "attention_mask")).all():  # The model assumes as much without it.
                continue
            if value.tolist() != self.processor.create_mm_token_type_ids(ids.tolist()):
                raise ValueError(f"its {key} does not follow from the tokens")
            self._type_keys.append(key)

    def _call(self, text: str, images: Sequence[Any], **options: Any) -> dict[str, Any]:
        return dict(self.processor(text=[text], images=[list(images)], return_tensors="pt", **options))

    @cached_property
    def _settings(self) -> dict[str, Any]:
        settings = self.processor.to_dict()
        if isinstance(settings.get("video_processor"), NoVideo):
            del settings["video_processor"]
        return settings

    @cached_property
    def fingerprint(self) -> str:
        settings = {key: value for key, value in self._settings.items() if key != "video_processor"}
        return digest(json.dumps(settings, sort_keys=True, default=str), self.in_document, self.starts_chats)

    @cached_property
    def in_document(self) -> str:
        """It is what the processor's own template writes more for two images than for one."""
        with suppress(ConfigError, ValueError):
            template = ChatTemplate({"chat_template": _templates_of(self.processor).get("default")}, any_of(()))
            image, text = {"type": "image"}, {"type": "text", "text": "Why?"}
            one, two = (template.render([{"role": "user", "content": [*[image] * n, text]}]) for n in (1, 2))
            end = two.index("Why?")
            added = two[end - len(two) + len(one) : end]
            if added.count(self.marker) == 1 and two.count(added) == 2:
                return added
        return self.marker

    def placeholder(self, width: int, height: int) -> str:
        if max(width, height) > _MOST_ELONGATED * min(width, height):
            raise ValueError(f"a {width} x {height} image has one side over {_MOST_ELONGATED} times the other")
        if (width, height) not in self._placeholders:
            try:
                result = self._call(self.marker, [_blank((width, height))], add_special_tokens=False, **self._crude)
            except Exception as error:
                raise ValueError(f"the processor refuses a {width} x {height} image ({first_line(error)})") from error
            text = self._tokenizer.decode(result["input_ids"][0].tolist())
            self._placeholders[width, height] = sys.intern(text)  # Many sizes have the same.
        return self._placeholders[width, height]

    def token_inputs(self, tokens: np.ndarray, spans: Sequence[Span]) -> dict[str, Tensor]:
        has_types = spans and self._type_keys
        types = self.processor.create_mm_token_type_ids([tokens.tolist()])[0] if has_types else [0] * len(tokens)
        return {key: torch.tensor(types, dtype=torch.long) for key in self._type_keys}

    def image_inputs(self, images: Sequence[Any]) -> dict[str, Tensor]:
        inputs = self._call(self.marker * len(images), images)
        return {key: value for key, value in inputs.items() if key not in self._text_keys}

    def save(self, folder: Path) -> None:
        (folder / "processor_config.json").write_text(json.dumps(self._settings, indent=2, sort_keys=True))
        template = json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template")
        if isinstance(template, str):  # A processor does not look for it among the tokenizer's settings.
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _blank(size: tuple[int, int]) -> Any:
    from PIL import Image

    return Image.new("RGB", size)
