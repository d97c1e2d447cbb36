import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.data.corpora import EOS, byte_tokens, config_for, jsonl, loader_for, tokens_of, write
from torchtitan_like.config import to_toml
from torchtitan_like.data.preparing import convert
from torchtitan_like.errors import ConfigError


def write_files(folder, count):
    """File n is one document of 99 bytes and its EOS."""
    texts = [f"{number:03}" * 33 for number in range(count)]
    for number, text in enumerate(texts):
        write(folder / "data" / f"{number:03}.jsonl", jsonl([text]))
    return folder / "data", texts


@pytest.fixture
def tokenised(monkeypatch):
    """The names of the files that were tokenised."""
    names, tokenise = [], convert.tokenise

    def counting(files, *arguments):
        names.extend(os.path.basename(file.path) for file in files)
        tokenise(files, *arguments)

    monkeypatch.setattr(convert, "tokenise", counting)
    return names


def test_only_an_edited_file_is_prepared_again_even_with_its_size_and_time_kept(tmp_path, tokenised):
    data, texts = write_files(tmp_path, 3)
    assert tokens_of(tmp_path, data) == tokens_of(tmp_path, data) == byte_tokens(texts)
    before = (data / "001.jsonl").stat()
    write(data / "001.jsonl", jsonl(["x" * 99]))
    os.utime(data / "001.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens_of(tmp_path, data) == byte_tokens([texts[0], "x" * 99, texts[2]])
    assert tokenised == ["000.jsonl", "001.jsonl", "002.jsonl", "001.jsonl"]


def test_another_text_field_is_not_served_from_the_cache(tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"text": "one", "title": "two"}')
    assert tokens_of(tmp_path, path) == byte_tokens(["one"])
    assert tokens_of(tmp_path, path, text_field="title") == byte_tokens(["two"])


def test_a_text_field_is_refused_unless_some_file_has_fields(tmp_path):
    record = b'{"title": "two"}'
    for name, data, format in (("a.txt", record, "auto"), ("b", b"text", "auto"), ("c.jsonl", record, "lines")):
        with pytest.raises(ConfigError, match="text_field = 'title' is for"):
            tokens_of(tmp_path, write(tmp_path / name, data), text_field="title", format=format)
    write(tmp_path / "mixed-1.txt", b"one\n"), write(tmp_path / "mixed-2", record)
    assert tokens_of(tmp_path, tmp_path / "mixed-*", text_field="title") == byte_tokens(["one\n", "two"])


KILLED_IN_THE_THIRD_FILE = """
import os, signal, sys
from torchtitan_like.config import load_config
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.preparing import store
from torchtitan_like.data.corpus import Corpus

def add(writer, part, *arguments, add=store.ShardWriter.add, **columns):
    add(writer, part, *arguments, **columns)
    if part.path.endswith("002.jsonl"):
        os.kill(os.getpid(), signal.SIGKILL)

store.ShardWriter.add = add
Corpus(load_config(sys.argv[1]), load_tokenizer("bytes"))
"""


def test_after_a_kill_only_the_unfinished_files_are_prepared(tmp_path, tokenised):
    data, texts = write_files(tmp_path, 4)
    config = write(tmp_path / "run.toml", to_toml(config_for(tmp_path, data)).encode())
    assert subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_FILE, config]).returncode == -9
    assert tokens_of(tmp_path, data) == byte_tokens(texts)
    assert tokenised == ["002.jsonl", "003.jsonl"]


def test_two_jobs_on_one_cache_split_the_files(tmp_path, tokenised, monkeypatch):
    data, texts = write_files(tmp_path, 6)
    config_for(tmp_path, data)
    together, tokenise = threading.Barrier(2, timeout=60), convert.tokenise
    monkeypatch.setattr(convert, "tokenise", lambda *arguments: (together.wait(), tokenise(*arguments)))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: tokens_of(tmp_path, data), range(2)))
    assert results == [byte_tokens(texts)] * 2 and sorted(tokenised) == sorted(os.listdir(data))


def test_a_damaged_shard_is_prepared_again_and_a_newer_one_refused(tmp_path):
    data, texts = write_files(tmp_path, 1)
    tokens_of(tmp_path, data)
    (shard,) = tmp_path.glob("cache/tokens/*")
    (shard / "tokens").write_bytes(b"")
    assert tokens_of(tmp_path, data) == byte_tokens(texts)
    (shard / "shard.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ConfigError, match="has format 2"):
        tokens_of(tmp_path, data)


def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path):
    data, _ = write_files(tmp_path, 1)
    with pytest.raises(ConfigError, match="data.cache_folder"):
        tokens_of(tmp_path, data, {"data.cache_folder": str(data / "000.jsonl")})


@pytest.mark.parametrize("files", [20, 100])
def test_max_tokens_takes_whole_files_in_seeded_order(tmp_path, tokenised, files):
    data, texts = write_files(tmp_path, files)

    def taken(max_tokens, seed=0):
        tokens = tokens_of(tmp_path, data, {"training.seed": seed}, max_tokens=max_tokens)
        assert len(tokens) == 100 * tokens.count(EOS)
        return {bytes(tokens[start : start + 99]).decode() for start in range(0, len(tokens), 100)}

    three = taken(201)
    assert len(tokenised) == (3 if files == 20 else 100)  # Many small files are prepared together.
    assert len(three) == 3 and three == taken(300) != set(texts[:3])
    assert three < taken(301) and three != taken(201, seed=1)
    assert tokens_of(tmp_path, data, max_tokens=10**6) == byte_tokens(texts)


def test_the_standard_library_is_the_default_corpus_with_validation_on_or_off(tmp_path):
    configs = [config_for(tmp_path, [], {"validation.enable": enable}) for enable in (False, True)]
    off, on = (loader_for(config).corpus.opened[0] for config in configs)
    assert off.training.fingerprint == on.training.fingerprint and on.training.tokens > 5 * 10**6
    paths = {origin.path for index in range(0, len(on.validation), 500) for origin in on.validation.origins(index)}
    assert paths and all(path.endswith(".py") and "site-packages" not in path for path in paths)
