"""Stored tokens that are damaged, before a run or during it, are never trained on."""

import os
import shutil

import pytest

from tests.data.corpora import batches_of, config_for, jsonl, loader_for, take, write
from tests.data.test_chat import write_chats
from tests.data.test_token_files import bare
from torchtitan_like.data.ordering import history
from torchtitan_like.data.preparing.store import Shard
from torchtitan_like.errors import ConfigError

SETTINGS = {"data.document_masking": True, "validation.fraction": 0.2}
PAIRS = [{"prompt": f"{number} =", "completion": f" {number}"} for number in range(40)]


def damage(path, byte=b"\0"):
    with open(path, "r+b") as file:
        file.write(byte * (path.stat().st_size // 2))


@pytest.mark.parametrize("name", ["tokens", "trained", "ends", "hashes", "blocks", "checks.json"])
def test_a_damaged_cache_is_made_again_at_the_start(tmp_path, capsys, name):
    config = config_for(tmp_path, write_chats(tmp_path / "a.jsonl", PAIRS), SETTINGS)
    expected = batches_of(config, 5)
    (shard,) = tmp_path.glob("cache/tokens/*")
    os.utime(shard / "checks.json", (0, 0))  # Or the damage might fall into the same tick of the clock.
    damage(shard / name)
    loader = loader_for(config)
    assert f"{shard} is damaged" in capsys.readouterr().err and take([loader], 5) == expected


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("harm", ["tokens", "ends", "cut", "gone"])
def test_a_cache_that_is_damaged_during_a_run_is_made_again(tmp_path, harm, workers):
    path = write(tmp_path / "a.jsonl", jsonl(f"document {number}" for number in range(400)))
    config = config_for(tmp_path, path, SETTINGS | {"data.num_workers": workers})
    expected, loader = batches_of(config, 9), loader_for(config)
    first = take([loader], 1)
    (shard,) = tmp_path.glob("cache/tokens/*")
    {"cut": lambda: os.truncate(shard / "tokens", 9), "gone": lambda: shutil.rmtree(shard.parent)}.get(
        harm, lambda: damage(shard / harm, b"\xff")
    )()
    assert first + take([loader], 8) == expected


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("harm", [damage, lambda path: os.truncate(path, 8)])
def test_a_token_file_that_changes_during_a_run_stops_it(tmp_path, harm, workers):
    path = write(tmp_path / "a.bin", bare([*range(1, 257)] * 2))
    loader = loader_for(config_for(tmp_path, path, {"data.num_workers": workers}))
    take([loader], 1)
    harm(path)
    with pytest.raises(ConfigError, match=f"^{path} has changed since the run began"):
        take([loader], 1)


def test_a_cache_is_not_mended_from_a_file_that_has_changed_too(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["before"] * 9))
    loader = loader_for(config_for(tmp_path, path))
    write(path, jsonl(["edited"] * 9))
    damage(next(tmp_path.glob("cache/tokens/*/tokens")))
    with pytest.raises(ConfigError, match=f"{path} has changed"):
        take([loader], 1)


def test_a_start_reads_no_tokens_unless_the_cache_was_touched(tmp_path, monkeypatch):
    config, passes = config_for(tmp_path, write(tmp_path / "a.jsonl", jsonl(["text"] * 9))), []
    loader_for(config)
    monkeypatch.setattr(Shard, "is_intact", lambda shard, check=Shard.is_intact: passes.append(1) or check(shard))
    loader_for(config)
    assert not passes
    os.utime(next(tmp_path.glob("cache/tokens/*/checks.json")), (0, 0))  # As after a copy.
    loader_for(config), loader_for(config)
    assert len(passes) == 1


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_shard_without_checksums_is_checked_once_and_gets_its_findings(tmp_path, capsys, is_whole):
    config = config_for(tmp_path, write(tmp_path / "a.jsonl", jsonl(["a <|endoftext|>"] * 9)))
    expected = batches_of(config, 2)
    (shard,) = tmp_path.glob("cache/tokens/*")
    (shard / "blocks").unlink(), (shard / "checks.json").unlink()
    if not is_whole:
        damage(shard / "tokens")
    capsys.readouterr()
    assert batches_of(config, 2) == expected and (shard / "blocks").exists()
    err = capsys.readouterr().err
    assert ("is damaged" in err) != is_whole and "9 documents with a special token's spelling" in err


@pytest.mark.parametrize(
    ("name", "text", "entries", "said"),
    [
        ("2.txt", "other", 9, "data/2.txt differs"),
        ("2b.txt", "other", 9, "data/2b.txt is new"),
        ("2.txt", None, 9, "2.txt is gone"),
        ("4.txt", None, 9, "4.txt is gone"),
        ("3.txt", "other", 2, "look at .*data/3.txt"),
    ],
)
def test_the_refusal_of_changed_data_names_the_file(tmp_path, monkeypatch, name, text, entries, said):
    monkeypatch.setattr(history, "_MAX_ENTRIES", entries)
    for number in range(5):
        write(tmp_path / "data" / f"{number}.txt", b"text%d" % number)
    loader = loader_for(config := config_for(tmp_path, tmp_path / "data"))
    take([loader], 1)
    write(tmp_path / "data" / name, text.encode()) if text else (tmp_path / "data" / name).unlink()
    with pytest.raises(ConfigError, match=said):
        loader_for(config).load_state_dict(loader.state_dict())
