"""Streamed sources. Each token of the files is another id, so a sample shows where it lies and whether it was seen."""

import json
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tests.data.corpora import all_tokens, config_for, jsonl, loader_for, take, write
from tests.data.test_remote import REPOSITORY, hub  # noqa: F401
from tests.data.test_stages import branch, train
from tests.faults.test_divergence import Poison
from torchtitan_like import Trainer
from torchtitan_like.checkpoint import apply_stored_run
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.record import RunRecord
from torchtitan_like.checkpoint.stored_run import StoredRun
from torchtitan_like.config import to_dict, to_toml
from torchtitan_like.data import build_tokenizer, open_validation_sets
from torchtitan_like.data.listing import remote
from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.preparing import prepare
from torchtitan_like.data.streaming import windows
from torchtitan_like.errors import ConfigError

FILES, DOCUMENTS, LENGTH = 12, 4, 10
FILE_TOKENS = DOCUMENTS * LENGTH
WINDOW_SAMPLES = (3 * FILE_TOKENS - 1) // 4
SETTINGS = {"training.seq_len": 4, "data.stream_window": 3, "model.args.vocab_size": 1000, "model.args.dim": 8}
SETTINGS |= {"model.args.n_layers": 1, "lr_scheduler.decay_ratio": 0.0}


def ids_file(number):
    ids = np.arange(number * FILE_TOKENS, (number + 1) * FILE_TOKENS).reshape(DOCUMENTS, LENGTH) + 300
    return jsonl(ids.tolist(), "input_ids")


@pytest.fixture(autouse=True)
def a_file_in_each_group(monkeypatch):
    monkeypatch.setattr(windows, "GROUP_BYTES", 1)


@pytest.fixture
def served(hub):  # noqa: F811
    hub.files = {f"ids/{number:02}.jsonl": ids_file(number) for number in range(FILES)}
    return hub


def streamed(folder, settings=(), run="run", path=f"hf://{REPOSITORY}/ids/*.jsonl", **source):
    own = {"job.dump_folder": str(folder / run), **SETTINGS, **dict(settings)}
    if source.get("stream") is False or "max_tokens" in source:
        del own["data.stream_window"]
    return config_for(folder, [{"path": path, "format": "ids", **source}], own)


def on_disk(folder, settings=(), run="run", files=FILES):
    for number in range(files):
        if not (folder / "ids" / f"{number:02}.jsonl").exists():
            write(folder / "ids" / f"{number:02}.jsonl", ids_file(number))
    return streamed(folder, settings, run, folder / "ids", stream=True)


def inputs_of(batches):
    return [token for batch in batches for row in batch["input"] for token in row]


def flat(*runs):
    return [token for taken in runs for rows in taken.values() for row in rows for token in row]


def resumed(config, state, **record):
    saved = SavedState(
        step=state["steps"], config=config.model_dump(mode="json"), dataloader=json.loads(json.dumps(state))
    )
    config.attach(stored_run=StoredRun(RunRecord(**record), own_checkpoint=saved, data_checkpoint=saved))
    loader = loader_for(config)
    loader.load_state_dict(saved.dataloader)
    return loader


def test_an_epoch_has_each_token_once_and_the_next_shuffles_the_documents_anew(tmp_path):
    batches = take([loader_for(on_disk(tmp_path))], 2 * WINDOW_SAMPLES)
    epochs, joins = (batches[:WINDOW_SAMPLES], batches[WINDOW_SAMPLES:]), []
    for epoch in epochs:
        assert len(set(inputs_of(epoch))) == len(inputs_of(epoch)) == FILES * FILE_TOKENS - 4 * 4
        pairs = {
            pair for b in epoch for row in zip(b["input"], b["labels"], strict=True) for pair in zip(*row, strict=True)
        }
        assert all(label == token + 1 for token, label in pairs if token % LENGTH != LENGTH - 1)
        joins.append({(token, label) for token, label in pairs if token % LENGTH == LENGTH - 1})
    assert len(joins[0] & joins[1]) < len(joins[0]) / 4


def test_the_first_windows_of_large_files_are_narrow_and_no_window_has_two_epochs():
    files = [DataFile(f"{number}.jsonl", 10**9, "") for number in range(100)]
    found = windows.Windows([windows.Start(0, 7, 16, files)], can_share=True)
    groups = [found[number].groups for number in range(17)]
    assert list(map(len, groups[:10])) == [1, 1, 2, 4, 8, 14, 14, 14, 14, 14]
    taken = [group for window in groups for group in window]
    assert sorted(taken[:100]) == list(range(100)) and len(set(taken[100:])) == len(taken[100:]) > 80


def test_the_batches_depend_on_no_layout_store_cache_or_length(served, tmp_path):
    expected = take([loader_for(on_disk(tmp_path))], 40)
    assert take([loader_for(streamed(tmp_path), 3, rank) for rank in range(3)], 40) == expected
    other = {"training.steps": 9999, "data.num_workers": 2, "data.cache_folder": str(tmp_path / "other")}
    assert take([loader_for(streamed(tmp_path, other))], 40) == expected
    assert take([loader_for(streamed(tmp_path, {"training.seed": 5}))], 40) != expected


def test_a_resume_fetches_only_its_own_window_and_the_next_is_fetched_ahead(served, tmp_path):
    whole = loader_for(streamed(tmp_path))
    take([whole], 18)  # Into the third window.
    state, expected = whole.state_dict(), take([whole], 20)
    shutil.rmtree(tmp_path / "cache")
    loader = resumed(streamed(tmp_path), state)
    assert len(list(tmp_path.glob("cache/streamed/*"))) == 3
    batches = iter(loader)
    first = take([batches], 1)
    while len(list(tmp_path.glob("cache/streamed/*/shard.json"))) < 6:
        time.sleep(0.02)
    assert first + take([batches], 19) == expected and loader.state_dict() == whole.state_dict()


def test_an_extended_run_is_the_long_run_and_both_hold_out_the_same_text(served, tmp_path, cli):
    validated = {"validation.enable": True, "validation.fraction": 0.2}
    short, long = (streamed(tmp_path, validated | {"training.steps": steps}) for steps in (2, 20))
    taken = {step: rows[:4] for step, rows in (train(short) | train(long)).items()}  # Validation's rows follow.
    assert flat(taken) == inputs_of(take([loader_for(streamed(tmp_path, validated, "other"))], 20))
    assert len(set(flat(taken))) == 20 * 16
    assert json.loads(cli("peek", tmp_path / "run", "--step", 9, "--json")[1])["inputs"] == taken[9]
    whole = streamed(tmp_path, validated, "whole", stream=False)
    reseeded = streamed(tmp_path, validated | {"training.seed": 5}, "reseeded")
    held = [
        set(all_tokens(open_validation_sets(c, build_tokenizer(c))[0].samples)) for c in (short, long, whole, reseeded)
    ]
    assert held[0] == held[1] == held[2] == held[3] and held[0].isdisjoint(flat(taken))


def test_copies_of_validation_documents_and_a_held_out_end_are_never_trained(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "VALIDATION_GROUPS", 2)
    for number in range(FILES):
        write(tmp_path / "copies" / f"{number}.jsonl", ids_file(0) + ids_file(1))
    write(tmp_path / "one" / "a.jsonl", jsonl([list(range(300, 700))], "input_ids"))
    for name in ("copies", "one"):
        config = streamed(tmp_path, {"validation.fraction": 0.25}, path=tmp_path / name, stream=True)
        held = set(all_tokens(open_validation_sets(config, build_tokenizer(config))[0].samples))
        trained = set(inputs_of(take([loader_for(config)], 50)))
        assert held.isdisjoint(trained) and len(held | trained) >= (76 if name == "copies" else 396)


def test_the_cache_stays_within_its_limit_and_one_that_is_too_small_is_refused(served, tmp_path):
    expected = take([loader_for(streamed(tmp_path))], 60)

    def used():
        return sum(path.stat().st_size for path in tmp_path.glob("cache/streamed/*/*"))

    limit = used() * 0.7
    shutil.rmtree(tmp_path / "cache")
    with pytest.MonkeyPatch.context() as patch:  # So that nothing is deleted while it is being counted.
        patch.setattr("torchtitan_like.data.streaming.cache.POLL_SECONDS", 60)
        batches = iter(loader_for(streamed(tmp_path, {"data.cache_max_gb": limit / 1e9})))
        assert all(take([batches], 1) == [batch] and used() <= limit for batch in expected)
    assert take([loader_for(streamed(tmp_path, {"data.cache_max_gb": limit / 1e9}))], 60) == expected
    with pytest.raises(ConfigError, match="cannot hold two windows"):
        loader_for(streamed(tmp_path, {"data.cache_max_gb": limit / 2e9}))
    with pytest.raises(ConfigError, match="is for streamed sources"):
        loader_for(streamed(tmp_path, {"data.cache_max_gb": 1}, stream=False))


def test_a_window_that_another_job_evicts_is_fetched_again(served, tmp_path):
    expected, loader = take([loader_for(streamed(tmp_path))], 3), loader_for(streamed(tmp_path))
    shutil.rmtree(tmp_path / "cache" / "streamed")
    assert take([loader], 3) == expected


def test_an_outage_and_dropped_connections_are_waited_out(served, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTITAN_LIKE_RETRY_SECONDS", "60")
    loader = loader_for(streamed(tmp_path))
    served.refusals, served.drops = [503] * 4, 1
    assert take([loader], 12) == take([loader_for(on_disk(tmp_path))], 12) and not served.refusals


def test_a_changed_file_stops_the_run_by_name_and_a_new_one_changes_nothing(served, tmp_path, capsys):
    loader, before = loader_for(streamed(tmp_path)), dict(served.files)
    unread = sorted(served.files.keys() - set(served.downloads))[0]
    of_same_size = b"".join(reversed(before[unread].splitlines(keepends=True)))
    for changed in (of_same_size, before[unread] + ids_file(14)):
        served.files[unread] = changed
        with pytest.raises(ConfigError, match=f"{unread} has changed since the run began"):
            take([loader], 30)
    state = loader.state_dict()
    for files, problem in (({unread: ids_file(15)}, "has changed"), ({unread: None}, "is gone")):
        served.files = {name: data for name, data in (before | files).items() if data}
        with pytest.raises(ConfigError, match=f"{unread} {problem}"):
            resumed(streamed(tmp_path), state)
    served.files = before | {"ids/00a.jsonl": ids_file(14)}
    assert (
        take([resumed(streamed(tmp_path), state)], 40)
        == take([loader_for(on_disk(tmp_path))], state["steps"] + 40)[-40:]
    )
    assert "has 1 new files" in capsys.readouterr().err


def test_local_files_may_move_but_not_change(tmp_path):
    loader = loader_for(on_disk(tmp_path))
    read = Path(loader.origin_of(0)["documents"][0].partition(":")[0]).name
    take([loader], 2)
    state, expected = loader.state_dict(), take([loader], 10)
    moved = (tmp_path / "ids").rename(tmp_path / "moved")
    assert take([resumed(streamed(tmp_path, path=moved), state)], 10) == expected
    write(moved / read, ids_file(15))
    with pytest.raises(ConfigError, match=f"{read} (has changed|gives other tokens)"):
        resumed(streamed(tmp_path, path=moved), state)


def test_a_branch_adds_files_and_changes_length_and_seed_and_repeats_nothing(tmp_path, cli):
    first = train(on_disk(tmp_path, {"training.steps": 9}, "first"))
    changes = {"training.seq_len": 2, "training.seed": 5, "training.steps": 9 + 56, **branch(tmp_path, "first")}
    config = on_disk(tmp_path, changes, "second", files=16)
    second = train(config, stop_at=30) | train(config)
    assert len(set(flat(first, second))) == 9 * 16 + 56 * 8 > FILES * FILE_TOKENS
    for step in (3, 10, 60):
        found = json.loads(cli("peek", tmp_path / "second", "--step", step, "--json")[1])
        assert found["inputs"] == (first | second)[step]


def test_stages_and_a_rollback_repeat_nothing_in_a_mix_with_a_source_that_is_prepared_whole(tmp_path):
    on_disk(tmp_path)
    np.arange(200, dtype=np.uint16).tofile(tmp_path / "a.bin")
    sources = [{"path": tmp_path / "ids", "stream": True, "weight": 3}, {"path": tmp_path / "a.bin", "weight": 1}]
    settings = {"training.steps": 16, "faults.max_rollbacks": 1, "faults.rise_steps": 3, **SETTINGS}
    config = config_for(tmp_path, sources, settings | {"training.seq_len_schedule": [{"step": 8, "seq_len": 2}]})
    taken = train(config, stop_at=13, callbacks=[Poison({8})]) | train(config)
    assert len(set(flat(taken))) == 7 * 16 + 9 * 8 and sum(token < 200 for token in flat(taken)) == 46


def test_streamed_examples_stay_whole_and_each_comes_once_an_epoch(tmp_path):
    for number in range(6):
        pairs = [{"prompt": "?", "completion": chr(65 + 4 * number + place) * 3} for place in range(4)]
        write(tmp_path / "chats" / f"{number}.jsonl", "\n".join(map(json.dumps, pairs)).encode())
    config = config_for(tmp_path, [{"path": tmp_path / "chats", "stream": True}], {"data.stream_window": 2})
    labels = [row[:5] for batch in take([loader_for(config)], 6) for row in batch["labels"]]
    assert sorted(labels) == [[letter] * 3 + [256, -100] for letter in range(65, 65 + 24)]


def test_a_run_from_before_streaming_keeps_its_batches_and_then_takes_new_files(served, tmp_path):
    def extended(steps):
        return streamed(tmp_path, {"training.steps": steps, "data.stream_window": None})

    loader = loader_for(streamed(tmp_path, max_tokens=50))  # Two files, which last for almost five steps.
    before = take([loader], 2)
    state = {key: value for key, value in loader.state_dict().items() if key != "edition"} | {"version": 2, "rules": 2}
    as_released = take([loader], 6)
    for planned, kept in ((3, 2), (8, 6)):  # The second was extended under the release, and repeats until its end.
        saved, config = SavedState(step=2, config=to_dict(extended(planned)), dataloader=state), extended(99)
        config.attach(
            stored_run=StoredRun(RunRecord(migrated=True, rules=2), own_checkpoint=saved, data_checkpoint=saved)
        )
        (loader := loader_for(config)).go_on_from(saved, is_own=True)
        after = take([loader], 10)
        again = resumed(extended(40), loader.state_dict(), migrated=True, rules=2)
        rest = take([again], 30)
        assert after[:kept] == as_released[:kept] and rest == take([loader], 30)
        assert len(set(inputs_of(before + after + rest))) == FILES * FILE_TOKENS - 4 * 4  # Four lots.
        if planned == 3:
            assert len(set(inputs_of((before + after + rest)[:29]))) == 29 * 16


@pytest.mark.parametrize(
    ("settings", "source", "message"),
    [
        ({"training.seq_len": 512}, {}, "no sample of 513 tokens"),
        ({}, {"max_tokens": 5}, "keep one"),
        ({}, {"dedup": True}, "dedup compares all documents"),
    ],
)
def test_what_cannot_be_streamed_is_refused(tmp_path, settings, source, message):
    on_disk(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Trainer(streamed(tmp_path, settings, path=tmp_path / "ids", stream=True, **source))


def test_prepare_fetches_what_the_run_will_take_so_that_it_needs_no_server(served, tmp_path, cli):
    config = streamed(tmp_path, {"training.steps": 12})
    assert cli("prepare", write(tmp_path / "run.toml", to_toml(config).encode()))[0] == 0
    assert len(served.downloads) == 6
    served.refusals = [403] * 999
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote, "_list_remote", Mock(side_effect=ConnectionError))
        assert take([loader_for(config)], 12) == take([loader_for(on_disk(tmp_path))], 12)


def test_ready_made_tokens_whose_documents_are_unknown_keep_their_order(served, tmp_path):
    served.files = {f"{n}.bin": np.arange(300 + 40 * n, 340 + 40 * n, dtype=np.uint16).tobytes() for n in range(3)}
    served.files["3.bin"] = np.array([256, 900] * 20, np.uint16).tobytes()  # The tokenizer's EOS, by chance.
    config = config_for(tmp_path, f"hf://{REPOSITORY}/*.bin", SETTINGS | {"data.stream_window": 4})
    rows = [row for batch in take([loader_for(config)], 9) for row in batch["input"]]
    assert all(row in ([256, 900] * 2, list(range(row[0], row[0] + 4))) for row in rows)


def held_and_trained(config, steps):
    held = {
        token for each in open_validation_sets(config, build_tokenizer(config)) for token in all_tokens(each.samples)
    }
    return held, set(inputs_of(take([loader_for(config)], steps)))


def scored(folder, scores):
    """A file of one letter for each score, where None leaves the field out."""
    for number, score in enumerate(scores):
        record = {"text": chr(65 + number) * 40} | ({} if score is None else {"score": score})
        write(folder / "scored" / f"{number:02}.jsonl", json.dumps(record).encode())
    return {"path": folder / "scored", "stream": True, "where": "score > 0"}


def test_eviction_deletes_only_what_the_cache_wrote(tmp_path):
    own = [write(tmp_path / "cache" / "streamed" / name, b"x" * 10**6) for name in ("mine/a.txt", f"{'0' * 32}/a.txt")]
    take([loader_for(on_disk(tmp_path, {"data.cache_max_gb": 1e-4}))], 2)
    assert all(list(path.parent.iterdir()) == [path] for path in own)


def test_a_file_that_another_job_evicts_just_as_it_is_finished_is_fetched_again(tmp_path, monkeypatch):
    expected, usable, evictions = take([loader_for(on_disk(tmp_path))], 2), prepare._usable_shard, [1, 2, 3, 4]
    shutil.rmtree(tmp_path / "cache")

    def evicted(unit, recipe, just_checked=False):
        if just_checked and evictions and evictions.pop():
            shutil.rmtree(unit.folder)
        return usable(unit, recipe, just_checked)

    monkeypatch.setattr(prepare, "_usable_shard", evicted)
    assert take([loader_for(on_disk(tmp_path))], 2) == expected


def test_fetching_an_evicted_file_again_shows_no_secret(served, tmp_path, capsys):
    loader = loader_for(streamed(tmp_path, path=f"{served.url}/{REPOSITORY}/resolve/main/ids/00.jsonl?token=hush"))
    shutil.rmtree(tmp_path / "cache" / "streamed")
    take([loader], 1)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file())
    assert "hush" not in capsys.readouterr().err + json.dumps(loader.state_dict()) and b"hush" not in stored


@pytest.mark.parametrize("gap", [0, None])
@pytest.mark.parametrize("limit", [None, 1.2e-5])
def test_a_long_stretch_of_files_that_match_nothing_or_lack_the_field_is_passed_over(tmp_path, gap, limit):
    settings = {"data.stream_window": 1, "data.shuffle": False, "training.seq_len": 4, "data.cache_max_gb": limit}
    config = config_for(tmp_path, [scored(tmp_path, [1, *[gap] * 20, 1])], settings)
    assert set(inputs_of(take([loader_for(config)], 6))) == {ord("A"), ord("V")}


def test_the_first_windows_may_be_empty_but_may_not_lack_the_field(tmp_path, capsys):
    settings = {"data.stream_window": 1, "data.shuffle": False, "training.seq_len": 4}
    source = scored(tmp_path, [*[0] * 18, 1])
    assert set(inputs_of(take([loader_for(config_for(tmp_path, [source], settings))], 1))) == {ord("S")}
    assert "about 0 " not in capsys.readouterr().err
    write(tmp_path / "scored" / "00.jsonl", b"")
    with pytest.raises(ConfigError, match="names 'scor', which no record"):
        loader_for(config_for(tmp_path, [source | {"where": "not scor < 1"}], settings))


def test_an_empty_file_does_not_make_the_cache_look_too_small(tmp_path):
    write(tmp_path / "data" / "a.jsonl", b"")
    write(tmp_path / "data" / "b.jsonl", jsonl(["some text " * 1000]))
    settings = {"data.stream_window": 1, "data.shuffle": False, "data.cache_max_gb": 1e-4}
    take([loader_for(config_for(tmp_path, [{"path": tmp_path / "data", "stream": True}], settings))], 1)


def test_a_resume_validates_each_source_on_its_own_files_though_it_has_all_of_another_s(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "VALIDATION_GROUPS", 2)
    on_disk(tmp_path)
    sources = [{"path": tmp_path / "ids" / name, "stream": True, "weight": 1} for name in ("0[01].jsonl", "*.jsonl")]
    config = config_for(tmp_path, sources, SETTINGS | {"validation.fraction": 0.25})
    before = [all_tokens(each.samples) for each in open_validation_sets(config, build_tokenizer(config))]
    take([loader := loader_for(config)], 1)
    resumed(config, loader.state_dict())
    assert [all_tokens(each.samples) for each in open_validation_sets(config, build_tokenizer(config))] == before


def test_a_branch_with_new_files_and_another_condition_holds_out_the_same_text(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "VALIDATION_GROUPS", 2)
    first = on_disk(tmp_path, {"validation.fraction": 0.25, "training.steps": 1}, "first", files=6)
    train(first)
    before, _ = held_and_trained(first, 0)
    settings = {"validation.fraction": 0.25, "training.steps": 2, **branch(tmp_path, "first")}
    on_disk(tmp_path)
    config = streamed(tmp_path, settings, "second", tmp_path / "ids", stream=True, where="input_ids | length > 0")
    for _ in range(2):  # As the branch begins, and as it resumes.
        apply_stored_run(settled := config.model_copy(deep=True), data_ranks=1)
        held, trained = held_and_trained(settled, 60)
        assert held == before and held.isdisjoint(trained) and len(trained) > 10 * FILE_TOKENS
        train(config)


@pytest.mark.parametrize("streams", [(True, True), (False, True), (True, False)])
def test_a_source_does_not_train_on_what_another_holds_out_of_its_files(tmp_path, monkeypatch, streams):
    monkeypatch.setattr(windows, "VALIDATION_GROUPS", 2)
    on_disk(tmp_path)
    part, whole = ({"path": tmp_path / "ids" / name, "stream": True, "weight": 1} for name in ("0[01].jsonl", "*"))
    config = config_for(
        tmp_path,
        [part | {"stream": streams[0]}, whole | {"stream": streams[1]}],
        SETTINGS | {"validation.fraction": 0.25},
    )
    held, trained = held_and_trained(config, 120)
    assert held and held.isdisjoint(trained) and len(trained) > 10 * FILE_TOKENS


def test_a_validation_file_among_a_streamed_source_s_files_is_left_out_and_a_resume_may_validate_on_another(
    served, tmp_path
):
    def validating(name):
        sets = [{"path": f"hf://{REPOSITORY}/ids/{name}", "format": "ids"}]
        return streamed(tmp_path, {"validation.enable": True, "validation.sources": sets, "data.shuffle": False})

    held, trained = held_and_trained(validating("01.jsonl"), 60)
    assert len(held) == FILE_TOKENS and held.isdisjoint(trained) and len(trained) > 10 * FILE_TOKENS
    take([loader := loader_for(validating("01.jsonl"))], 1)
    assert take([resumed(validating("00.jsonl"), loader.state_dict())], 3) == take([loader], 3)
