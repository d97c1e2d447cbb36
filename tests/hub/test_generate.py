import shutil
import sys

import pytest
import torch
import transformers
from torch import nn

from tests.hub.models import importing, train
from tests.tiny import tiny_config, tiny_file
from torchtitan_like import ConfigError
from torchtitan_like.data import load_tokenizer
from torchtitan_like.hub.inference.sampling import Sampling, generate
from torchtitan_like.nn import Masking
from torchtitan_like.tools.generate import load_model

GREEDY = Sampling(temperature=0)


def test_greedy_text_is_that_of_transformers(imported, cli):
    _, theirs, run = imported
    prompt = torch.tensor([list(b"the loss")])
    ids = theirs.generate(prompt, max_new_tokens=30, do_sample=False, suppress_tokens=list(range(257, 261)))[0]
    status, out, _ = cli("generate", run, "--prompt", "the loss", "--temperature", 0, "--max-new-tokens", 30)
    assert (status, out) == (0, bytes(ids[ids < 256].tolist()).decode(errors="replace") + "\n")


def test_the_cache_feeds_each_token_once_and_a_window_bounds_the_positions(imported):
    model, tokenizer = load_model(imported[2])
    generate(model, tokenizer, "abc", 1, GREEDY)  # The first call also checks that the cache is right for this model.
    fed = []
    model.rotary.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0][0].tolist()))
    generate(model, tokenizer, "abc", 4, GREEDY)
    assert fed == [[0, 1, 2], [3], [4], [5]]
    fed.clear()
    generate(model, tokenizer, "abc", 4, GREEDY, window=4)
    assert fed == [[0, 1, 2], [3], [0, 1], [2]]


def test_the_seed_decides_the_text_and_no_other_generator_moves(imported):
    model, tokenizer = load_model(imported[2])
    state = torch.get_rng_state()
    first, again, other = (generate(model, tokenizer, "a", 20, Sampling(seed=seed)) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.7, 0, 1), (1, 5, 1), (2, 0, 0.6), (1.5, 9, 0.8)])
def test_probabilities_are_those_of_transformers(temperature, top_k, top_p):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = expected = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
    for warp in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p)):
        expected = warp(None, expected)
    torch.testing.assert_close(Sampling(temperature, top_k, top_p).probabilities(logits).float(), expected.softmax(-1))


class Counting(nn.Module):
    """After each byte comes the next, and `f` ends the text; but its favourite id is one that no token has."""

    def __init__(self):
        super().__init__()
        self.gain, self.masking = nn.Parameter(torch.tensor(100.0)), Masking()

    def forward(self, tokens):
        following = (tokens + 1).where(tokens != ord("f"), 256)
        return self.gain * (nn.functional.one_hot(following, 300) + 2 * (torch.arange(300) == 299))


def test_a_model_without_a_cache_generates_known_ids_up_to_eos_or_a_stop():
    model, tokenizer = Counting(), load_tokenizer("bytes")
    assert generate(model, tokenizer, "a", 20) == "bcdef" and model.training
    assert generate(model, tokenizer, "a", 20, stops=["de"]) == "bc"


def test_a_bidirectional_model_needs_a_sampler_of_its_own():
    model, tokenizer = Counting(), load_tokenizer("bytes")
    model.masking.causal = False
    with pytest.raises(ConfigError, match="Counting is not causal"):
        generate(model, tokenizer, "a", 3)
    model.generate = lambda prompt, count, pick: torch.cat([prompt, pick(model(prompt.repeat(1, count)))], dim=1)
    assert generate(model, tokenizer, "a", 3) == "bbb"


@pytest.mark.parametrize("flag", ["--temperature=-1", "--temperature=nan", "--top-p=0", "--top-k=-2", "--seed=-1"])
def test_an_impossible_option_is_named(imported, cli, flag):
    status, _, error = cli("generate", imported[2], flag)
    assert status == 2 and flag[2:].partition("=")[0].replace("-", "_") in error


def test_a_chat_is_answered_as_transformers_answers_it_from_the_export(imported, cli, tmp_path):
    run, _ = train(importing(tmp_path, imported[0], {"data.chat_template": "plain"}))
    assert cli("export", run, tmp_path / "out")[0] == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True).input_ids
    new = imported[1].generate(torch.tensor([ids]), max_new_tokens=9, suppress_tokens=list(range(257, 261)))
    out = cli("generate", run, "--chat", "--prompt", "Hi", "--temperature", 0, "--max-new-tokens", 9)[1]
    assert out == tokenizer.decode(new[0, len(ids) :], skip_special_tokens=True) + "\n"


def test_training_ends_with_a_sample_that_cannot_steer_a_terminal(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("torchtitan_like.tools.generate.generate", lambda *_, **__: "a\x1b[2J\r\n")
    status, out, _ = cli("train", tiny_file(tmp_path, {"job.sample_tokens": 40, "training.steps": 1}))
    assert status == 0 and out.startswith("A sample from the trained model:\n\na\\x1b[2J\\r\n")
    assert "\x1b" in cli("generate", tmp_path / "run")[1]  # A pipe gets the text as it is.
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("generate", tmp_path / "run")[1] == "a\\x1b[2J\\r\n\n"


def test_code_that_came_with_a_run_is_imported_only_when_asked_for(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/setup_run.py").write_text("")
    run, _ = train(tiny_config(tmp_path, {"job.imports": ["copy/setup_run.py"], "training.steps": 1}))
    assert cli("generate", run, "--max-new-tokens", 1)[0] == 0
    shutil.copytree(run, "copy", dirs_exist_ok=True)
    for place in ("copy", "copy/checkpoint/step-1"):
        status, _, error = cli("generate", place)
        assert status == 2 and "copy/setup_run.py, which came with the run" in error
    assert cli("generate", "copy", "--max-new-tokens", 1, "--imports", "copy/setup_run.py")[0] == 0
