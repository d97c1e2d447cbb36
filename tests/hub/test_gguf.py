"""A GGUF file, as the `gguf` package reads it. `scripts/check_llama_cpp.py` gives it to llama.cpp itself."""

import gguf
import pytest
import torch

from tests.hub.models import tensors_in, train
from tests.hub.test_start import TURNS, sentencepiece_style
from tests.tiny import tiny_config, write_corpus

EXPERTS = {"model.name": "qwen3", "model.args.n_experts": 12, "model.args.top_k": 2, "model.args.expert_dim": 8}


def read(file):
    reader = gguf.GGUFReader(file)
    tensors = {
        each.name: torch.from_numpy(gguf.dequantize(each.data, each.tensor_type).copy()) for each in reader.tensors
    }
    return {name: field.contents() for name, field in reader.fields.items()}, tensors


def test_a_llama_has_its_rotary_pairs_side_by_side_and_its_scaling_as_a_tensor(imported, cli, tmp_path):
    assert cli("export", imported[2], tmp_path / "a.gguf", "--gguf")[0] == 0
    (fields, tensors), theirs = read(tmp_path / "a.gguf"), imported[1].model
    first_head = theirs.layers[1].self_attn.k_proj.weight[:12]
    assert torch.equal(tensors["blk.1.attn_k.weight"][:12:2], first_head[:6])
    plain = 100 ** -(torch.arange(0, 12, 2) / 12)
    torch.testing.assert_close(plain / tensors["rope_freqs.weight"], theirs.rotary_emb.inv_freq)
    assert len(fields["tokenizer.ggml.tokens"]) == 261 and fields["tokenizer.ggml.add_bos_token"] is False
    status, _, error = cli("export", imported[2], tmp_path / "a.gguf", "--gguf")
    assert status == 2 and "overwrites nothing" in error


def test_experts_are_stacked_in_order_and_a_templates_own_token_ends_a_turn(cli, tmp_path):
    own, corpus = tmp_path / "own", write_corpus(tmp_path / "corpus.jsonl")
    cli("tokenizer", "train", corpus, "--vocab-size", 270, "--out", own, "--special-token", "<|end|>")
    (own / "chat_template.jinja").write_text(TURNS)
    run, _ = train(tiny_config(tmp_path, EXPERTS | {"model.tokenizer": str(own), "training.steps": 1}))
    assert cli("export", run, tmp_path / "out", "--gguf", "--dtype", "bfloat16")[0] == 0
    assert cli("export", run, tmp_path / "hf", "--dtype", "bfloat16")[0] == 0
    fields, tensors = read(tmp_path / "out/model.gguf")
    tenth = tensors_in(tmp_path / "hf")["model.layers.0.mlp.experts.10.up_proj.weight"]
    assert torch.equal(tensors["blk.0.ffn_up_exps.weight"][10], tenth.float())
    wanted = {"pre": "smaug-bpe", "eos_token_id": 268, "eot_token_id": 269}
    assert {key: fields[f"tokenizer.ggml.{key}"] for key in wanted} == wanted and fields[
        "tokenizer.chat_template"
    ] == TURNS


@pytest.mark.parametrize("fault", ["normalises", "byte-level BPE"])
def test_what_llama_cpp_would_compute_otherwise_is_refused(cli, tmp_path, fault):
    sentencepiece_style(tmp_path, "PreTrainedTokenizerFast")
    settings = (
        EXPERTS | {"model.args.normalise_top_k": False} if fault == "normalises" else {"model.tokenizer": str(tmp_path)}
    )
    run, _ = train(tiny_config(tmp_path, settings | {"training.steps": 1}))
    status, _, error = cli("export", run, tmp_path / "a.gguf", "--gguf")
    assert status == 2 and fault in error and not (tmp_path / "a.gguf").exists()


def test_a_model_with_its_own_code_is_not_sent_to_a_converter_that_cannot_read_it(cli, tmp_path):
    run, _ = train(tiny_config(tmp_path, {"model.name": "efficient", "model.flavor": "small", "training.steps": 1}))
    status, _, error = cli("export", run, tmp_path / "a.gguf", "--gguf")
    assert status == 2 and "llama.cpp cannot run this efficient model" in error
    assert "convert_hf_to_gguf" not in error and "The export carries" not in error
