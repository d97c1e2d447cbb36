import base64
import copy
import json
from types import SimpleNamespace

import pytest
import tiktoken.registry
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from tests.data.corpora import all_tokens, config_for, jsonl, loader_for, tokens_of, write
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.encoding.bpe import _spell, train_bpe
from torchtitan_like.data.reading import readers
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.inference.sampling import prompt_ids

TEXT = "It's 1234567 na\u00efve words,\n\n  \u4e2d\u6587 \U0001f600\tdef f(x):  \r\n\treturn x  \n "
SPELLINGS = " <|endoftext|> <|begin_of_text|><|im_end|> </s>"


def ranks_of(backend):
    to_byte = {_spell(bytes([byte])): byte for byte in range(256)}
    return {bytes(map(to_byte.get, token)): id for token, id in backend.get_vocab(False).items() if "<|" not in token}


def from_hub(name):
    try:
        return load_tokenizer(name)
    except ConfigError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def register_tiktoken(monkeypatch, ranks, pattern, specials):
    """As tiktoken's own encodings are registered, which would download their ranks."""
    parts = {"name": "local", "pat_str": pattern, "mergeable_ranks": ranks, "special_tokens": specials}
    monkeypatch.setattr(tiktoken.registry, "ENCODING_CONSTRUCTORS", {"local": lambda: parts})


@pytest.fixture(scope="module")
def bpe():
    return train_bpe([TEXT * 3, "1234 567 4567", json.__doc__], 500, ["<|endoftext|>"])


@pytest.fixture(params=["bytes", "tokenizer.json", "tokenizer.model", "tiktoken", "sentencepiece"])
def name(request, bpe, tmp_path, monkeypatch):
    path = tmp_path / "given" / ("tokenizer.model" if request.param == "tokenizer.model" else "tokenizer.json")
    if request.param == "tokenizer.json":
        return write(path, bpe.to_str().encode())
    if request.param == "tokenizer.model":
        lines = (b"%s %d\r\n" % (base64.b64encode(token), rank) for token, rank in ranks_of(bpe).items())
        return write(path, b"".join(lines)).parent
    if request.param == "tiktoken":  # The possessive forms and the gap in the ids that cl100k_base has.
        pattern = r"[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
        register_tiktoken(monkeypatch, ranks_of(bpe), pattern, {"<|endoftext|>": 502})
        return "tiktoken:local"
    if request.param == "sentencepiece":  # As Llama 2's tokenizer.json is built.
        vocabulary = ["<s>", "</s>", "\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
        model = tokenizers.models.BPE({t: i for i, t in enumerate(vocabulary)}, [("\u2581", "a")], byte_fallback=True)
        backend, normalizers, decoders = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
        backend.add_special_tokens(["<s>", "</s>"])
        return write(path, backend.to_str().encode())
    return "bytes"


def test_text_survives_and_a_special_tokens_spelling_stays_text(name):
    tokenizer = copy.deepcopy(load_tokenizer(name))
    ids, sizes = tokenizer.encode(TEXT + SPELLINGS), tokenizer.token_bytes()
    assert tokenizer.decode(ids) == TEXT + SPELLINGS
    assert not {tokenizer.bos_id, tokenizer.eos_id} & set(ids)
    leading_space = tokenizer.decode([tokenizer.eos_id]) == "</s>"
    assert sizes[ids].sum() == len((TEXT + SPELLINGS).encode()) + leading_space and sizes[tokenizer.eos_id] == 0


def test_transformers_reads_a_saved_tokenizer_with_the_same_ids(name, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer(name)
    tokenizer.save(tmp_path / "saved")
    ours, theirs = load_tokenizer(tmp_path / "saved"), AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert tokenizer.encode(TEXT) == ours.encode(TEXT) == theirs.encode(TEXT, add_special_tokens=False)
    assert tokenizer.encode(SPELLINGS) == ours.encode(SPELLINGS)
    assert tokenizer.eos_id == ours.eos_id == theirs.eos_token_id
    assert tokenizer.bos_id == ours.bos_id == theirs.bos_token_id or theirs.bos_token_id is None
    assert tokenizer.vocab_size == ours.vocab_size == len(theirs)
    assert theirs("a" + SPELLINGS).keys() == {"input_ids", "attention_mask"}
    assert theirs("a" + SPELLINGS)["input_ids"] == prompt_ids(tokenizer, "a" + SPELLINGS)
    assert ours.fingerprint == getattr(tokenizer, "converted", lambda: tokenizer)().fingerprint
    assert (tokenizer.token_bytes() == ours.token_bytes()).all()


def test_each_document_ends_with_eos_and_a_long_one_has_the_tokens_of_the_whole(name, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 64)
    tokenizer, texts = load_tokenizer(name), ["short", "a long text, of words\nand a few lines " * 20]
    bos = tokenizer.start_ids
    expected = [id for text in texts for id in (*bos, *tokenizer.encode(text), tokenizer.eos_id)]
    assert tokens_of(tmp_path, write(tmp_path / "a.jsonl", jsonl(texts)), {"model.tokenizer": str(name)}) == expected


def test_tiktoken_gives_the_ids_of_tokenizers_with_gpt2s_vocabulary(tmp_path, monkeypatch):
    reference = from_hub("openai-community/gpt2")
    register_tiktoken(monkeypatch, ranks_of(reference.backend), r50k_pat_str, {"<|endoftext|>": 50256})
    tokenizer, text = (
        load_tokenizer("tiktoken:local"),
        TEXT + SPELLINGS + json.__doc__ + tiktoken.Encoding.encode.__doc__,
    )
    assert tokenizer.encode("Hello world") == [15496, 995]
    assert tokenizer.bos_id == tokenizer.eos_id == reference.bos_id == reference.eos_id == 50256
    tokenizer.save(tmp_path)
    assert tokenizer.encode(text) == reference.encode(text) == load_tokenizer(tmp_path).encode(text)
    path = write(tmp_path / "a.jsonl", jsonl(["Hello world", "Hello"]))
    assert tokens_of(tmp_path, path, {"model.tokenizer": "tiktoken:local"}) == [15496, 995, 50256, 15496, 50256]


def test_saving_keeps_the_chat_template(tmp_path, bpe):
    from transformers import AutoTokenizer

    write(tmp_path / "tokenizer.json", bpe.to_str().encode())
    write(tmp_path / "chat_template.jinja", b"{% for m in messages %}[{{ m.content }}]{% endfor %}")
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    chat = [{"role": "user", "content": "hi"}]
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").apply_chat_template(chat, tokenize=False) == "[hi]"


def test_a_tokenizer_without_an_eos_gets_one_and_never_truncates(tmp_path, capsys):
    backend = train_bpe([TEXT], 260, [])
    backend.enable_truncation(4)
    tokenizer = load_tokenizer(write(tmp_path / "tokenizer.json", backend.to_str().encode()))
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (260, 261) and "is added" in capsys.readouterr().err
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_a_specs_own_tokenizer_needs_only_three_members_and_is_not_served_anothers_tokens(tmp_path):
    config = config_for(tmp_path, write(tmp_path / "a.jsonl", jsonl(["ab", "c"])), {"training.seq_len": 1})
    for shift in (0, 1):
        own = SimpleNamespace(vocab_size=300, decode=str, encode=lambda text, by=shift: [ord(c) + by for c in text[:9]])
        tokens = all_tokens(loader_for(config, tokenizer=own).corpus.opened[0].training)
        assert tokens == [97 + shift, 98 + shift, 99 + shift]


@pytest.mark.parametrize(
    ("given", "content", "message"),
    [
        ("missing/tokenizer.json", None, "does not exist"),
        ("tiktoken:cl100k", None, "did you mean cl100k_base"),
        (".", None, "holds no tokenizer.json"),
        ("tokenizer.json", b'{"model": 1', "is not a tokenizer.json"),
        ("tokenizer.model", b"\n\x0e\n\x05<unk>\x15\0\0", "SentencePiece"),
        ("tokenizer.model", b"YQ== 0\n", "is incomplete"),
    ],
)
def test_a_bad_tokenizer_is_refused_with_its_key(tmp_path, monkeypatch, given, content, message):
    monkeypatch.chdir(tmp_path)
    if content:
        write(tmp_path / given, content)
    with pytest.raises(ConfigError, match=f"model.tokenizer: .*{message}"):
        tokens_of(tmp_path, "unread", {"model.tokenizer": given})
