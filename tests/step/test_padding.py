"""Padding counts in no term, load or bias."""

import json

import pytest
import torch

from tests import families
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.model.names import named_weights
from torchtitan_like.step.batches import real_tokens, without_padding

CHATS = [("What ends a loop?", "break"), ("A key?", "A dictionary."), ("Hi", "Hello there"), ("12 + 3?", "15")]
CASES = {
    "qwen3": families.QWEN3_MOE | {"plugins.watch": True},
    "gpt_oss": families.GPT_OSS,
    "qwen3_next": families.QWEN3_NEXT,
    "mtp": families.MTP,
    "diffusion": families.DIFFUSION,
}


def on_chats(folder, settings, run):
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in CHATS]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": pair}) + "\n" for pair in turns))
    data = {"training.dataset_path": str(folder / "chats.jsonl"), "data.chat_template": "plain"}
    config = tiny_config(folder, data | {"optimizer.name": "SGD", "checkpoint.enable": False} | settings, run)
    trainer = Trainer(config)
    trainer.train()
    lines = [json.loads(line) for line in (folder / run / "metrics.jsonl").read_text().splitlines()]
    kept = ("loss", "grad_norm", "expert_load", "activation", "attention_logit")
    figures = {(line["step"], key): x for line in lines for key, x in line.items() if key.startswith(kept)}
    return config, figures, named_weights(trainer.model_parts)


@pytest.mark.parametrize("name", CASES)
def test_more_padding_or_packing_changes_nothing(tmp_path, name):
    config, figures, weights = on_chats(tmp_path, CASES[name] | {"training.seq_len": 64}, "short")
    others = {"long": {"training.seq_len": 160}}
    if name != "diffusion":  # Its noise is drawn for each sample.
        others["packed"] = {"training.seq_len": 256, "training.global_batch_size": 1, "data.document_masking": True}
    for run, settings in others.items():
        _, other_figures, other_weights = on_chats(tmp_path, CASES[name] | settings, run)
        assert other_figures == pytest.approx(figures, rel=1e-4)
        torch.testing.assert_close(other_weights, weights)
    if name == "qwen3":
        assert logged(config, "loss/balance")[0] == pytest.approx(2)


def test_prompts_are_real_tokens_and_a_given_mask_has_the_last_word():
    inputs = {"input": torch.tensor([[5, 6, 7, 8, 9, 0]]), "document_ids": torch.tensor([[0, 0, 0, 1, 1, 1]])}
    labels = torch.tensor([[-100, 7, -100, 9, -100, -100]])
    real = real_tokens((inputs, labels), causal=True)
    assert real.int().tolist() == [[1, 1, 0, 1, 0, 0]]
    assert real_tokens((inputs, labels), causal=False).all()
    assert without_padding(inputs["input"], (inputs, labels), real).tolist() == [[5, 6, 7, 8, 9, -100]]
    mask = torch.tensor([[0, 1, 1, 1, 1, 0]])
    assert real_tokens((inputs | {"token_mask": mask}, labels), causal=True).int().equal(mask.int())
