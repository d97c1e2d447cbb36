"""Image-text types of `transformers`, from chats with images to an export. The matrix script tries all types."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounter
from torch.utils.flop_counter import FlopCounterMode

from tests.any_model.cases import BASE, read_log
from tests.any_model.image_cases import save_tiny
from tests.images.pictures import picture, saved, write_records
from tests.tiny import logged, tiny_config
from torchtitan_like import Callback, cli, engine
from torchtitan_like.data.images.library import load_processor
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.image_cost import image_cost
from torchtitan_like.tools.export import empty_folder, plan_adapter, plan_model
from torchtitan_like.tools.plan import Planner
from torchtitan_like.trainer import Trainer

SIZES = [(96, 64), (64, 64), (40, 120)]


def chat(number):
    """Chat n has n % 3 images."""
    question = [*[{"type": "image"}] * (number % 3), {"type": "text", "text": f"Q{number}"}]
    answer = [{"type": "text", "text": f"It is {number}."}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a Qwen3-VL, which has its own positions and adds features between blocks, and twelve chats."""
    folder = tmp_path_factory.mktemp("images")
    save_tiny(folder / "model", "qwen3_vl")
    images = [[saved(folder, 10 * n + k, SIZES[k + n % 2]) for k in range(n % 3)] for n in range(12)]
    write_records(folder / "chats.jsonl", [{"messages": chat(n), "images": images[n]} for n in range(12)])
    return folder


def config_of(folder, run, settings=None):
    own = {"checkpoint.initial_load_path": str(folder / "model"), "checkpoint.initial_load_in_hf": True}
    own |= {"model.tokenizer": None, "training.dataset_path": str(folder / "chats.jsonl"), "training.seq_len": 64}
    return tiny_config(folder, BASE | own | {"checkpoint.enable": True} | (settings or {}), run)


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def prompt_of(processor):
    question = [{"type": "image", "image": picture(10, SIZES[1])}, {"type": "text", "text": "Q"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": question}], **options)


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def after_step(self, trainer, result):
        self.seen.append(result.batch.share)


def test_a_run_has_the_librarys_loss_and_its_export_answers_as_generate_does(folder, capsys):
    settings = {"data.document_masking": False, "validation.enable": True, "validation.steps": 1}
    settings |= {"validation.dataset_path": str(folder / "chats.jsonl"), "plugins.freeze.patterns": ["*.patch_embed"]}
    settings |= {"optimizer.groups": [{"pattern": "model.visual.blocks.*", "lr": 0.0}]}
    Trainer(config := config_of(folder, "run", settings), [batches := Batches()]).train()
    inputs, labels = batches.seen[0]
    types = inputs["mm_token_type_ids"]
    logits = (start := load(folder / "model"))(inputs["input"], mm_token_type_ids=types, **inputs["images"].joined())[0]
    assert logged(config)[0] == pytest.approx(F.cross_entropy(logits.flatten(0, 1), labels.flatten()).item(), 1e-5)
    assert logged(config, "val_loss")

    (folder / "model").rename(folder / "gone")  # The run has all that it needs.
    try:
        plan_model(TrainedModel(folder / "run")).write(empty_folder(str(out := folder / "export")), 10**9)
        exported, processor = load(out), load_processor(str(out))
        prompt = prompt_of(processor)
        ids = exported.generate(
            **prompt, max_new_tokens=6, do_sample=False, suppress_tokens=range(len(processor.tokenizer), 352)
        )
        expected = processor.tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])
        for place in (folder / "run", out):
            capsys.readouterr()
            flags = ["--chat", "--prompt", "Q", "--temperature", "0", "--max-new-tokens", "6", "--image"]
            assert cli.main(["generate", str(place), *flags, str(folder / "10.png")]) == 0
            assert capsys.readouterr().out == f"{expected}\n"
    finally:
        (folder / "gone").rename(folder / "model")
    moved = {name for name, x in exported.named_parameters() if not torch.equal(x, start.get_parameter(name))}
    assert "model.visual.merger.linear_fc1.weight" in moved
    assert not [name for name in moved if "patch_embed" in name or "visual.blocks" in name]


def test_peft_loads_an_adapter_of_the_encoder_and_the_language_model(folder):
    from peft import PeftModel

    settings = {"plugins.lora": {"rank": 2, "targets": ["qkv", "q_proj"]}, "optimizer.name": "AdamW"}
    Trainer(config_of(folder, "lora", settings)).train()
    plan_adapter(trained := TrainedModel(folder / "lora"), None).write(empty_folder(str(folder / "adapter")), 10**9)
    plan_model(trained).write(empty_folder(str(folder / "merged")), 10**9)
    adapter = load_file(folder / "adapter" / "adapter_model.safetensors")
    assert any(x.any() for name, x in adapter.items() if "qkv.lora_B" in name)
    prompt = prompt_of(load_processor(str(folder / "merged")))
    adapted = PeftModel.from_pretrained(load(folder / "model"), folder / "adapter")
    torch.testing.assert_close(adapted(**prompt).logits, load(folder / "merged")(**prompt).logits, atol=1e-4, rtol=0)


def test_no_number_or_size_of_images_compiles_a_block_anew(folder, monkeypatch):
    """The run is from scratch, and its rows are packed."""
    counter, compile_with = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_with(function, backend=counter, dynamic=False))
    settings = {"checkpoint": None, "model.flavor": str(folder / "model"), "model.tokenizer": str(folder / "model")}
    settings |= {"compile.enable": True, "compile.components": ["model"], "training.local_batch_size": 1}
    with torch.no_grad():
        trainer = Trainer(config_of(folder, "compiled", settings))
    graphs, shapes = [], set()
    for inputs, labels in (next(batches) for batches in [iter(trainer.dataloader)] for _ in range(2)):
        trainer.runner.accumulate((inputs, labels), step=1)
        graphs.append(counter.frame_count)
        shapes |= {len(sample.get("pixel_values", ())) for sample in inputs["images"].samples}
    trainer.close()
    assert len(shapes) > 3 and graphs[0] == graphs[1] <= 6  # Three kinds of blocks, each with images and without.


def test_flops_and_the_plan_count_the_encoder(folder):
    blueprint = engine.resolve(config := config_of(folder, "planned")).blueprint
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model", attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model.model.get_image_features(**blueprint.image_example()[2])
    assert image_cost(blueprint).flops == pytest.approx(3 * counter.get_total_flops(), rel=0.01)

    text = config_of(folder, "planned", {"model.args.reads_images": False})
    seeing, blind = (Planner(each, 1, "h100").as_configured() for each in (config, text))
    assert seeing.memory.activations > blind.memory.activations + 2 * image_cost(blueprint).kept


def test_a_processor_that_does_not_fit_the_model_is_refused(folder):
    with pytest.raises(ConfigError, match="cannot run Qwen3VLForConditionalGeneration on what its processor makes"):
        engine.resolve(config_of(folder, "other", {"model.args.image_token_id": 5}))
    (folder / "bare").mkdir()
    (folder / "bare" / "config.json").write_text((folder / "model" / "config.json").read_text())
    with pytest.raises(ConfigError, match="images need the model's processor"):
        engine.resolve(config_of(folder, "bare", {"checkpoint": None, "model.flavor": str(folder / "bare")}))


def test_own_positions_and_masks_are_right_on_two_ranks_and_a_leak_is_refused(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "transformers_matrix.py"
    kinds = ["qwen3_vl:pipeline,tensor", "gemma3:context", "paligemma:fsdp"]
    done = subprocess.run(
        [sys.executable, script, "--images", "--out", tmp_path, *kinds], capture_output=True, text=True
    )
    assert "types in `transformers`" in done.stdout, done.stderr
    results = read_log(tmp_path / "results.jsonl")
    assert [results["qwen3_vl"][axis] for axis in ("pipeline", "tensor")] == ["ok", "ok"]
    assert [results["gemma3"][check] for check in ("documents", "context")] == ["ok", "ok"]
    assert re.search("^refused: .*see later ones", results["paligemma"]["one process"])
