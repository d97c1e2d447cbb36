"""Hugging Face models into split layouts, and out of them again."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.hub.models import importing, save_random_llama, tensors_in
from tests.tiny import logged
from torchtitan_like import Trainer
from torchtitan_like.data import build_dataloader, load_tokenizer
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.inference.sampling import Sampling, generate
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.tools.generate import load_model

SMOL = "HuggingFaceTB/SmolLM2-135M"


def train_each(configs):
    """For each run, the tensors that this rank read."""
    read, seen = ModelFiles.read, []
    ModelFiles.read = lambda self, name: seen[-1].append(name) or read(self, name)
    for config in configs:
        seen.append([])
        Trainer(config).train()
    return seen


def first_loss(model, config, tokenizer):
    loader = build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=load_tokenizer(tokenizer), job_config=config)
    inputs, labels = next(iter(loader))
    return torch.nn.functional.cross_entropy(model(inputs["input"]).logits.transpose(1, 2), labels).item()


def test_every_layout_imports_the_same_model_and_exports_identical_tensors(cli, tmp_path):
    theirs = save_random_llama(tmp_path / "source", tie_word_embeddings=True)
    layouts = {"fsdp": [], "fsdp_tensor": ["tensor"], "tensor_pipeline": ["tensor", "pipeline"]}
    configs = [
        importing(tmp_path, tmp_path / "source", {f"parallelism.{axis}_parallel_degree": 2 for axis in axes}, name)
        for name, axes in layouts.items()
    ]
    reads = run_ranks(4, train_each, configs)
    assert not any("layers.1." in name for name in reads[0][-1])  # A stage reads no other stage's weights.
    for name, config in zip(layouts, configs, strict=True):
        assert logged(config) == pytest.approx([first_loss(theirs, config, tmp_path / "source")], rel=1e-5)
        assert cli("export", config.job.dump_folder, tmp_path / f"{name}_out")[0] == 0
        torch.testing.assert_close(
            tensors_in(tmp_path / f"{name}_out"), tensors_in(tmp_path / "source"), atol=0, rtol=0
        )


@torch.no_grad()
def test_smollm2_imports_trains_on_two_ranks_and_exports_back(cli, tmp_path):
    try:
        source = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"the hub cannot be reached for {SMOL}: {str(error).splitlines()[0]}")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    # SGD keeps the checkpoint small, and steps this short vanish in bfloat16 even where a weight is zero.
    config = importing(
        tmp_path, SMOL, {"optimizer.name": "SGD", "optimizer.lr": 1e-44, "training.global_batch_size": 2}
    )
    run_ranks(2, train_each, [config])
    assert logged(config) == pytest.approx([first_loss(theirs, config, source)], rel=1e-5)

    ours, tokenizer = load_model(config.job.dump_folder, "cpu")
    their_tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(source), "The capital of France is"
    tokens = their_tokenizer(prompt, return_tensors="pt").input_ids
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    greedy = their_tokenizer.decode(theirs.generate(tokens, max_new_tokens=12, do_sample=False)[0])
    assert prompt + generate(ours, tokenizer, prompt, 12, Sampling(temperature=0)) == greedy
    del ours, theirs

    assert cli("export", config.job.dump_folder, tmp_path / "out", "--dtype", "bfloat16")[0] == 0
    before, after = ModelFiles(source), tensors_in(tmp_path / "out")
    assert after.keys() == before.tensors.keys()
    assert all(torch.equal(tensor, before.read(name)) for name, tensor in after.items())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(prompt).input_ids == tokens[0].tolist()
