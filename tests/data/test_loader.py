import json
import shutil
from collections import Counter

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.corpora import EOS, batches_of, byte_tokens, config_for, jsonl, loader_for, rows_of, take, write
from tests.data.test_token_files import bare
from tests.tiny import tiny_config
from torchtitan_like.data import is_local
from torchtitan_like.data.batches import collate
from torchtitan_like.data.ordering.stream import Sample
from torchtitan_like.errors import ConfigError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Short documents of lower-case letters, and long ones of capitals."""
    folder = tmp_path_factory.mktemp("mix")
    write(folder / "short.jsonl", jsonl(chr(97 + i % 26) * (1 + i % 5) for i in range(90)))
    write(folder / "long.jsonl", jsonl(chr(65 + i) * (200 + i) for i in range(4)))
    write(folder / "digits.jsonl", jsonl(str(i**9) for i in range(50)))
    return folder


def mixed(folder, overrides=None, weights=(3, 1)):
    names = ("short", "long", "digits")
    tables = [
        {"path": folder / f"{name}.jsonl", "weight": weight} for name, weight in zip(names, weights, strict=False)
    ]
    return config_for(folder, tables, overrides)


def resumed(state, config, ranks=1):
    loaders = [loader_for(config, ranks, rank) for rank in range(ranks)]
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def busy(batch_size):
    return {
        "training.global_batch_size": batch_size,
        "training.batch_size_schedule": [{"step": 4, "global_batch_size": 7}],
        "data.weight_schedule": [{"step": 6, "weights": {"long": 5}}],
        "data.skip_steps": [3, 8],
        "data.document_masking": True,
    }


def test_documents_are_packed_without_padding_and_labels_are_the_next_tokens(tmp_path):
    texts = ["one", "tw\u00f6", "<|endoftext|> stays text", "x" * 40]
    config = config_for(tmp_path, write(tmp_path / "a.jsonl", jsonl(texts)), {"data.shuffle": False})
    (batch,), tokens = batches_of(config, 1), byte_tokens(texts)
    assert np.ravel(batch["input"]).tolist() == tokens[:64]
    assert np.ravel(batch["labels"]).tolist() == tokens[1:65]


@settings(max_examples=12)
@given(st.integers(2, 5), st.integers(1, 9))
def test_any_number_of_ranks_sees_the_same_global_batches(folder, ranks, batch_size):
    config = mixed(folder, busy(batch_size))
    batches = batches_of(config, 9, ranks)
    assert batches == batches_of(config, 9)
    assert [len(batch["input"]) for batch in batches] == [batch_size] * 3 + [7] * 6


def test_workers_change_neither_the_batches_nor_the_saved_position(folder):
    expected = batches_of(mixed(folder, busy(3)), 8)
    ahead = loader_for(mixed(folder, busy(3) | {"data.num_workers": 2}))
    assert isinstance(ahead, StatefulDataLoader) and take([ahead], 3) == expected[:3]
    assert take(resumed(ahead.state_dict(), mixed(folder, busy(3) | {"data.num_workers": 1})), 5) == expected[3:]


@pytest.mark.parametrize(("files", "ranks"), [(7, 2), (2, 5), (70, 3)])
def test_every_sample_comes_once_an_epoch(tmp_path, files, ranks):
    texts = [f"document {number} of the corpus" for number in range(70)]
    for file, part in enumerate(np.array_split(texts, files)):
        write(tmp_path / "data" / f"{file:02}.jsonl", jsonl(part))
    tokens = byte_tokens(texts)
    samples = [tokens[start : start + 16] for start in range(0, len(tokens) - 16, 16)]
    batches = batches_of(config_for(tmp_path, tmp_path / "data"), len(samples) // 2 + 1, ranks)
    rows = [row for batch in batches for row in batch["input"]]
    first, second = rows[: len(samples)], rows[len(samples) : 2 * len(samples)]
    assert sorted(first) == sorted(second) == sorted(samples)
    assert samples != first != second


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 3)), min_size=2, max_size=4))
def test_repeated_resumes_on_other_ranks_go_on_exactly_across_epochs(folder, launches):
    config, seen = mixed(folder, busy(5)), []  # An epoch of `short` is 22 samples.
    state = loader_for(config).state_dict()
    for steps, ranks in [*launches, (8, 1)]:
        loaders = resumed(state, config, ranks)
        seen += take(loaders, steps)
        state = loaders[0].state_dict()
        assert state["layout_independent"] and all(loader.state_dict() == state for loader in loaders)
    assert seen == batches_of(config, len(seen))


def test_loading_a_state_rewinds_a_running_loader(folder):
    loader = loader_for(mixed(folder))
    batches = iter(loader)
    take([batches], 2)
    state, expected = loader.state_dict(), take([batches], 3)
    loader.load_state_dict(state)
    assert take([batches], 3) == expected


def test_sources_mix_by_tokens_whatever_their_documents_lengths(folder):
    config = mixed(folder, {"data.weight_schedule": [{"step": 11, "weights": {"short": 1, "long": 3}}]})
    is_long = [min(row) < 97 for row in rows_of(config, 20)]
    assert [sum(is_long[start : start + 4]) for start in range(0, 80, 4)] == [1] * 10 + [3] * 10


def test_sources_without_weights_are_each_read_once_an_epoch(folder):
    config = mixed(folder, {"training.global_batch_size": 22 + 50}, weights=(None, None))
    assert Counter(min(row) < 97 for row in rows_of(config, 1)) == {False: 22, True: 50}


def test_the_start_prints_tokens_shares_and_epochs(folder, capsys):
    loader_for(mixed(folder, {"training.steps": 10}))
    rows = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert ["short", "360", "75.0%", "1.36"] in rows and ["long", "810", "25.0%", "0.20"] in rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training.seed": 1}, "training.seed was 0 and is now 1"),
        ({"training.seq_len": 8}, "training.seq_len was 16 and is now 8"),
        ({"data.shuffle": False}, "data.shuffle was True"),
        ({"training.global_batch_size": 8}, "was 4 from step 1 and is now 8 .*batch_size_schedule"),
        ({"training.batch_size_schedule": [{"step": 5, "global_batch_size": 8}]}, "8 from step 5"),
        ({"data.weight_schedule": [{"step": 5, "weights": {"long": 3}}]}, "1/2 : 1/2 from step 5"),
        ({"data.sources.0.weight": 1}, "shares was 3/4 : 1/4 .*weight_schedule"),
        ({"data.skip_steps": [5]}, r"skip_steps was \[\] and is now \[5\]"),
        ({"data.sources.1.weight": 0}, "sources were short, long and are now short"),
        ({"validation.enable": True}, "held out 0 of short .*validation.dataset_path"),
    ],
)
def test_a_resume_refuses_to_rewrite_the_past(folder, change, message):
    loader = loader_for(mixed(folder))
    take([loader], 5)
    with pytest.raises(ConfigError, match=f"steps 1 to 5: .*{message}"):
        resumed(loader.state_dict(), mixed(folder, change))


def test_a_resume_may_change_the_future_and_bring_in_a_new_source(folder):
    loader = loader_for(mixed(folder))
    past = take([loader], 5)
    future = {
        "training.batch_size_schedule": [{"step": 6, "global_batch_size": 9}],
        "data.weight_schedule": [{"step": 6, "weights": {"digits": 8}}],
        "data.skip_steps": [6],
    }
    config = mixed(folder, future, weights=(6, 2, 0))
    rest = take(resumed(loader.state_dict(), config), 3)
    assert past + rest == batches_of(config, 8)
    assert any(min(row) < 65 for row in rest[0]["input"])


def test_a_resume_accepts_moved_data_and_refuses_edited_data(tmp_path, folder):
    loader = loader_for(config_for(tmp_path, folder / "short.jsonl"))
    take([loader], 2)
    state, moved = loader.state_dict(), tmp_path / "moved.jsonl"
    shutil.copy(folder / "short.jsonl", moved)
    assert take(resumed(state, config_for(tmp_path, moved)), 2) == take([loader], 2)
    moved.write_bytes(moved.read_bytes().replace(b"zz", b"zy"))
    with pytest.raises(ConfigError, match="the files or the tokenizer of short have changed"):
        resumed(state, config_for(tmp_path, moved))


def test_a_state_from_a_newer_version_or_another_loader_is_refused(folder):
    loader = loader_for(mixed(folder))
    with pytest.raises(ConfigError, match="format 4"):
        loader.load_state_dict(loader.state_dict() | {"version": 4})
    with pytest.raises(ConfigError, match="another loader's"):
        loader.load_state_dict({"position": 3})


def test_document_ids_and_positions_restart_after_each_eos(folder):
    for batch in batches_of(mixed(folder, {"data.document_masking": True, "validation.fraction": 0.2}), 8):
        for row, ids, positions in zip(batch["input"], batch["document_ids"], batch["positions"], strict=True):
            assert ids == [row[:place].count(EOS) for place in range(16)]
            assert positions == [ids[:place].count(ids[place]) for place in range(16)]


def add_noise(inputs, labels, generator):
    weights = torch.rand(len(labels), generator=generator)
    return {**inputs, "loss_weights": weights, "loss_denominator": torch.tensor(len(labels))}, inputs["input"]


def test_a_transforms_noise_belongs_to_the_sample_and_spares_the_padding(folder):
    config = mixed(folder)
    batches = batches_of(config, 3, transform=add_noise)
    assert batches == batches_of(config, 3, ranks=3, transform=add_noise)
    assert len({tuple(row) for batch in batches for row in batch["loss_weights"]}) == 12
    inputs, labels = next(iter(loader_for(config, 3, 2, transform=add_noise)))
    assert (labels == -100).all() and not inputs["loss_denominator"].any() and not inputs["loss_weights"].any()


def test_a_sample_may_be_short_and_train_only_some_tokens():
    inputs, labels = collate([Sample(np.array([5, 6, 7]), trained=np.array([False, False, True]))], 1, 3, False)
    assert inputs["input"].tolist() == [[5, 6, 0]] and labels.tolist() == [[-100, 7, -100]]


def test_reading_leaves_the_global_generator_alone(folder):
    before = torch.get_rng_state()
    batches_of(mixed(folder), 2)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.seq_len": 360}, "short.jsonl has 360 tokens to train on, fewer than the 361"),
        ({"data.sources.0.path": "nowhere/*.txt"}, r"nowhere/\*.txt matches no file"),
        ({"data.sources.0.weight": None}, "only some sources have a weight"),
        ({"data.sources.0.weight": 0, "data.sources.1.weight": 0}, "every source has the weight 0"),
        ({"data.sources.0.weight": 1e-9}, "less than a millionth"),
        ({"data.sources.0.name": "a", "data.sources.1.name": "a"}, "two sources named 'a'"),
        ({"data.sources.0.eos_id": 3}, "eos_id, which is for ready-made tokens"),
        ({"data.weight_schedule": [{"step": 2, "weights": {"lung": 1}}]}, "did you mean long"),
        ({"training.dataset": "c4"}, "both give the data"),
        ({"training.dataset": "c5", "data.sources": None}, "not a known corpus"),
        ({"validation.steps": 0}, "or -1 for all"),
        ({"validation.fraction": 0.1, "validation.dataset": "c4_validation"}, "keep one"),
    ],
)
def test_impossible_data_settings_are_refused_at_the_start(folder, overrides, message):
    with pytest.raises(ConfigError, match=message):
        loader_for(mixed(folder, overrides))


def test_is_local_tells_whether_a_run_needs_the_network_or_missing_files(tmp_path):
    assert is_local(tiny_config(tmp_path))
    assert not is_local(tiny_config(tmp_path, {"training.dataset_path": "missing.jsonl"}))
    assert not is_local(tiny_config(tmp_path, {"training.dataset_path": None, "training.dataset": "c4"}))
    assert not is_local(tiny_config(tmp_path, {"validation.enable": True, "validation.dataset": "c4_validation"}))


@pytest.mark.gpu
def test_batches_for_a_gpu_are_pinned_and_read_ahead(folder):
    loader = loader_for(mixed(folder, {"training.device": "cuda"}))
    inputs, labels = next(iter(loader))
    assert loader.num_workers == 1 and inputs["input"].is_pinned() and labels.is_pinned()


def test_a_corpus_of_many_shards_stays_under_the_usual_limit_of_open_files(tmp_path):
    for number in range(300):
        write(tmp_path / "corpus" / f"{number}.bin", bare([1 + number % 250, 256] * 16))
    config = config_for(tmp_path, tmp_path / "corpus", {"data.document_masking": True, "training.seq_len": 32})
    before = psutil.Process().num_fds()
    loader = loader_for(config)
    take([loader], 300 // config.training.global_batch_size + 1)
    assert len(list(tmp_path.glob("cache/tokens/*"))) == 300
    assert psutil.Process().num_fds() - before < 600
