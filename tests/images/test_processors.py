"""A batch is what the model's own processor gives for the same chats."""

import pytest
import torch
import transformers

from tests.images.pictures import loader_of, picture, saved, vision_config, write_records
from tests.images.processors import NAMES, tiny_processor
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.images.library import load_processor, with_processor
from torchtitan_like.data.images.prompt import image_prompt
from torchtitan_like.errors import ConfigError

IMAGE = {"type": "image"}
SIZES = {1: (40, 12), 2: (9, 30), 3: (20, 20)}


def text(words):
    return {"type": "text", "text": words}


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": parts} for turn, parts in enumerate(contents)]


CHATS = [
    (chat([IMAGE, text("What is it?")], [text("noise")]), [1]),
    (chat([text("Hello")], [text("Hi")]), []),
    (chat([text("This"), IMAGE, IMAGE], [text("two")], [IMAGE, text("And?")], [text("one")]), [2, 3, 1]),
]
ANSWERS = ["noise<end>", "Hi<end>", "two<end>one<end>"]


def ours(folder, processor, config):
    processor.tokenizer.save_pretrained(folder / "tokenizer")
    return with_processor(load_tokenizer(folder / "tokenizer"), processor, config)


def theirs(processor, messages, seeds, **options):
    images = iter([picture(seed, SIZES[seed]) for seed in seeds])
    filled = [
        turn | {"content": [part | {"image": next(images)} if part is IMAGE else part for part in turn["content"]]}
        for turn in messages
    ]
    return processor.apply_chat_template(filled, tokenize=True, return_dict=True, return_tensors="pt", **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_has_the_processors_tokens_and_pixels(tmp_path, name):
    if name in ("smolvlm", "idefics3") and getattr(transformers.SmolVLMImageProcessorPil, "is_dummy", False):
        pytest.skip("in this `transformers`, the processor needs torchvision")
    records = [{"messages": turns, "images": [saved(tmp_path, n, SIZES[n]) for n in seeds]} for turns, seeds in CHATS]
    path = write_records(tmp_path / "chats.jsonl", records)
    config = vision_config(tmp_path, path, training__seq_len=192, data__shuffle=False)
    config.data.num_workers = int(name == "qwen3_vl")  # Its grids are integers, which a worker sends beside floats.
    tokenizer = ours(tmp_path, processor := tiny_processor(name), config)
    inputs, labels = next(iter(loader_of(config, tokenizer)))
    for row, (messages, seeds) in enumerate(CHATS):
        expected = theirs(processor, messages, seeds)
        ids, _ = expected.pop("input_ids")[0], expected.pop("attention_mask")
        assert inputs["input"][row, : len(ids) - 1].tolist() == ids[:-1].tolist()
        assert tokenizer.decode(labels[row][labels[row] >= 0]) == ANSWERS[row]
        given = {key: value[row, None, : len(ids)] for key, value in inputs.items() if key not in ("input", "images")}
        torch.testing.assert_close(given | inputs["images"].samples[row], dict(expected), rtol=0, atol=0)

    prompt = image_prompt(tokenizer, "What is it?", [str(tmp_path / "1.png")], chat=True)
    expected = theirs(processor, CHATS[0][0][:1], [1], add_generation_prompt=True)
    assert prompt.ids == expected["input_ids"][0].tolist()
    assert torch.equal(prompt.image_inputs["pixel_values"], expected["pixel_values"])

    tokenizer.save(tmp_path / "saved")
    again = load_processor(str(tmp_path / "saved"))
    torch.testing.assert_close(dict(theirs(again, *CHATS[2])), dict(theirs(processor, *CHATS[2])), rtol=0, atol=0)
    reloaded = with_processor(load_tokenizer(tmp_path / "saved"), again, config)
    assert (reloaded.fingerprint, reloaded.images.fingerprint) == (tokenizer.fingerprint, tokenizer.images.fingerprint)


def test_a_document_has_the_tokens_that_the_template_puts_around_an_image(tmp_path):
    path = write_records(tmp_path / "pages.jsonl", [{"text": "See <image> here", "image": saved(tmp_path, 3, (8, 16))}])
    config = vision_config(tmp_path, path)
    tokenizer = ours(tmp_path, tiny_processor("qwen2_5_vl"), config)
    sample = loader_of(config, tokenizer).corpus.sample(0)
    assert tokenizer.decode(sample.tokens) == "See <|vision_start|><|image_pad|><|image_pad|><|vision_end|> here<eos>"


def test_a_processor_whose_tokens_we_cannot_reproduce_is_refused(tmp_path):
    class Numbering(transformers.LlavaProcessor):
        def replace_image_token(self, image_inputs, image_idx, **options):
            return f"{image_idx}: {super().replace_image_token(image_inputs, image_idx, **options)}"

    processor = tiny_processor("llava")
    processor.__class__ = Numbering
    with pytest.raises(ConfigError, match="Numbering cannot be used for images: its tokens are not those"):
        ours(tmp_path, processor, vision_config(tmp_path))
