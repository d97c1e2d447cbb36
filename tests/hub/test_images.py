"""`generate --image` and the export of a model of our own that reads images."""

import pytest
import torch
import transformers

from tests.images.pictures import captions, vision_config
from torchtitan_like.data.images.prompt import image_prompt
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.tools.export import empty_folder, plan_model
from torchtitan_like.tools.generate import Sampling, continue_prompt
from torchtitan_like.trainer import Trainer


def test_generate_with_a_cache_answers_each_image_as_the_export_does_without_one(tmp_path, own_modules):
    settings = {"training__steps": 1, "model__args__init_std": 0.5, "checkpoint__enable": True}
    Trainer(vision_config(tmp_path, captions(tmp_path), **settings)).train()
    trained, answers = TrainedModel(tmp_path / "run"), set()
    plan_model(trained).write(empty_folder(str(tmp_path / "export")), 10**9)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    for path in (str(tmp_path / name) for name in ("10.png", "20.png")):
        ids, by_token, pixels = image_prompt(trained.tokenizer, "a", [path], chat=False)
        given = {"images": [pixels], "image_slots": by_token["image_slots"][None]}
        theirs = exported.generate(torch.tensor([ids]), **given, max_new_tokens=8, do_sample=False)[0, len(ids) :]
        answers.add(ours := continue_prompt(trained, "a", 8, Sampling(0), None, "cpu", images=[path]))
        assert ours == "a" + trained.tokenizer.decode(theirs.tolist())
    assert len(answers) == 2

    with pytest.raises(ValueError, match="give each row its own images"):
        exported(torch.tensor([ids]), **pixels)
    with pytest.raises(ConfigError, match=r"the prompt has \d+ tokens, and the model sees 3"):
        continue_prompt(trained, "a", 8, Sampling(0), 3, "cpu", images=[path])
