"""The `vision` family: against `transformers`' ViT, from a text run, and split over ranks."""

import base64
import gzip
import io
import json

import pytest
import torch
import transformers
from PIL import Image

from tests.distributed.layouts import assert_same, check_layouts
from tests.families import QWEN3_MOE, random_model
from tests.images.pictures import VISION, captions, loader_of, picture, saved, vision_config, write_records
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.data.images.shapes import COLOURS, CORNERS, drawn_shapes
from torchtitan_like.errors import ConfigError
from torchtitan_like.models.vision import FLAVORS
from torchtitan_like.models.vision.model import build_model
from torchtitan_like.nn.images import Images


def published_vit(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder)
    return model.vit.eval()


def test_a_run_starts_from_a_text_run_and_a_published_encoder_and_resumes(tmp_path):
    (text := Trainer(tiny_config(tmp_path, QWEN3_MOE | {"training.steps": 1}, "text"))).train()
    vit, path = published_vit(tmp_path / "vit"), captions(tmp_path)
    settings = {f"model__args__{name}": None for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim")}
    settings |= {"model__args__vit_layers": 2, "checkpoint__initial_encoder": str(tmp_path / "vit")}
    settings |= {"checkpoint__initial_load_path": str(tmp_path / "text"), "checkpoint__interval": 2}
    with pytest.raises(ConfigError, match='add "encoder" to checkpoint.initial_fresh'):
        Trainer(vision_config(tmp_path, path, **settings))
    settings |= {"checkpoint__initial_fresh": ["encoder", "projector"]}
    with pytest.raises(ConfigError, match=r"has another shape; in \[model.args\], set vit_heads = 2$"):
        Trainer(vision_config(tmp_path, path, **settings, model__args__vit_heads=4))

    trainer = Trainer(config := vision_config(tmp_path, path, **settings))
    (model,) = trainer.model_parts
    for name, weight in text.model_parts[0].state_dict().items():
        assert torch.equal(model.state_dict()[name], weight), name
    pixels = trainer.tokenizer.images.image_inputs([picture(1), picture(2)])["pixel_values"]
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    theirs = processor([picture(1), picture(2)], return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(pixels, theirs)
    torch.testing.assert_close(model.encoder(pixels).flatten(1, 2), vit(theirs).last_hidden_state[:, 1:])

    trainer.train()
    losses = logged(config)
    (tmp_path / "vit" / "model.safetensors").unlink()
    Trainer(vision_config(tmp_path, path, **settings, checkpoint__load_step=2)).train()
    assert logged(config) == losses


def test_each_image_takes_the_place_of_its_own_placeholders(tmp_path):
    records = [
        {"text": f"{'ab'[:n]}<image>c<image>", "images": [saved(tmp_path, n), saved(tmp_path, 5)]} for n in (1, 2)
    ]
    records.insert(1, {"text": "no image at all", "images": []})
    config = vision_config(tmp_path, write_records(tmp_path / "a.jsonl", records), training__seq_len=15)
    inputs, _ = next(iter(loader_of(config)))
    model = random_model(tmp_path, VISION | {"model.args.vocab_size": 257})
    expected = model.tok_embeddings(inputs["input"])
    for row, sample in enumerate(inputs["images"].samples):
        if sample:
            first = inputs["input"][row].tolist().index(256)
            patches = model.projector(model.encoder(sample["pixel_values"])).flatten(1, 2)
            expected[row, first : first + 4], expected[row, first + 5 : first + 9] = patches
    assert 2 <= sum(map(bool, inputs["images"].samples)) < 4
    torch.testing.assert_close(model.embed(inputs["input"], inputs["image_slots"], inputs["images"]), expected)


@pytest.mark.parametrize("decoder", ["llama3-debugmodel", "qwen3_next-tiny", "deepseek_v3-tiny", "gpt_oss-tiny"])
def test_any_decoder_sees_an_image_only_from_its_place_on(decoder):
    vit = {
        "image_size": 8,
        "patch_size": 2,
        "merge": 2,
        "vit_dim": 8,
        "vit_heads": 2,
        "vit_layers": 1,
        "vit_ffn_dim": 8,
    }
    model = build_model(type(FLAVORS[decoder])(**vars(FLAVORS[decoder]) | vit | {"vocab_size": 9, "n_layers": 2}))
    with torch.no_grad():
        model.init_weights()
        tokens, slots = torch.ones(1, 8, dtype=torch.long), torch.tensor([[0, 0, 1, 2, 3, 4, 0, 0]])
        one, other = (
            model(tokens, image_slots=slots, images=Images([{"pixel_values": torch.randn(1, 3, 8, 8)}]))[0]
            for _ in range(2)
        )
    assert ((one - other).abs().amax(1) > 1e-5).tolist() == [False] * 2 + [True] * 6


def test_patches_find_their_places_in_a_slice_of_the_sequence(tmp_path):
    settings = VISION | {"data.sources": [{"path": str(captions(tmp_path))}], "training.seq_len": 16}
    settings |= {"data.document_masking": True, "training.local_batch_size": 2}
    cases = {layout: (layout, settings) for layout in ("tp=2", "cp=2")}
    assert_same(check_layouts(tmp_path, cases))


def test_the_drawn_captions_are_true_and_the_shuffled_ones_are_not(tmp_path):
    def is_true(line):
        record = json.loads(line)
        _, colour, _, _, _, corner = record["text"].split(" ", 5)
        image = Image.open(io.BytesIO(base64.b64decode(record["image"].partition(",")[2])))
        return image.getpixel(CORNERS[corner]) == COLOURS[colour]

    def share(name):
        lines = gzip.decompress(drawn_shapes(name, tmp_path).read_bytes()).splitlines()
        return sum(map(is_true, lines)) / len(lines)

    assert share("drawn-shapes-validation") == 1
    assert share("drawn-shapes-shuffled") < 0.15
