"""A new tokenizer takes its embeddings from the old one's pieces."""

import pytest
import torch
import transformers

from tests.hub.models import importing, save_random_llama, train
from tests.hub.test_start import TEXT, sentencepiece_style, trained_tokenizer
from torchtitan_like import ConfigError
from torchtitan_like.data import load_tokenizer
from torchtitan_like.engine import resolve
from torchtitan_like.hub.pieces import pieces_of

NEW = {"checkpoint.initial_new_tokenizer": True}
OTHER_TEXT = "these losses fall on everything, stepping 中文 中文"


@pytest.mark.parametrize(("source", "size", "name"), [("run", 264, "llama3"), ("hub", 285, "transformers")])
def test_each_row_is_the_mean_of_those_that_transformers_gives_the_tokens_text(tmp_path, cli, source, size, name):
    theirs = save_random_llama(tmp_path / "base", vocab_size=280, pad_token_id=270)
    old = transformers.AutoTokenizer.from_pretrained(trained_tokenizer(tmp_path / "base", TEXT, 278))
    new = transformers.AutoTokenizer.from_pretrained(trained_tokenizer(tmp_path / "new", OTHER_TEXT, size))
    settings, start = NEW | {"model.tokenizer": str(tmp_path / "new"), "model.name": name}, tmp_path / "base"
    if source == "run":
        start, _ = train(importing(tmp_path, start, run="parent"))
        settings["checkpoint.initial_load_in_hf"] = False
    for steps in (1, 2):  # The second launch resumes.
        run, model = train(importing(tmp_path, start, settings | {"training.steps": steps}))
    assert all(getattr(module, "padding_idx", None) is None for module in model.modules())
    assert cli("export", run, tmp_path / "out")[0] == 0
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")

    texts = {id: new.decode([id]) for id in range(size)}
    pieces = {id: old.encode(text) for id, text in texts.items() if "\ufffd" not in text}
    assert ours.config.vocab_size == size and max(map(len, pieces.values())) > 1
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        wanted = torch.stack([theirs.get_parameter(table)[ids].mean(0) for ids in pieces.values()])
        torch.testing.assert_close(ours.get_parameter(table)[list(pieces)], wanted)


def test_parts_of_characters_and_an_old_tokenizer_that_adds_a_space_are_spelled_rightly(tmp_path):
    sentencepiece_style(tmp_path, "PreTrainedTokenizerFast")
    old, new = load_tokenizer(tmp_path), load_tokenizer(trained_tokenizer(tmp_path / "new", "aa 中 中 a a", 262))
    pieces = pieces_of(new, old)
    for text in ("aa", "中", " a", "中文 aa"):
        tokens = [old.backend.id_to_token(piece) for id in new.encode(text) for piece in pieces[id]]
        assert "<unk>" not in tokens
        spelled = [bytes.fromhex(x[3:5]) if x.startswith("<0x") else x.replace("▁", " ").encode() for x in tokens]
        assert b"".join(spelled) == text.encode()
    assert pieces[new.eos_id] == [old.eos_id]


def test_what_would_lose_the_new_embeddings_is_refused(tmp_path):
    save_random_llama(base := tmp_path / "base")
    named = NEW | {"model.tokenizer": str(trained_tokenizer(tmp_path / "new"))}
    for settings, message in [(NEW, "needs model.tokenizer"), (named | {"plugins.lora.rank": 2}, "modules_to_save")]:
        with pytest.raises(ConfigError, match=message):
            resolve(importing(tmp_path, base, settings))
    resolve(importing(tmp_path, base, named | {"plugins.lora.modules_to_save": "tok_embeddings,output"}))
    for file in base.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match="needs the old tokenizer"):
        resolve(importing(tmp_path, base, named))
