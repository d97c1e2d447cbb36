"""Preparing and validating on real ranks."""

import os

import pytest
import torch.distributed as dist

from tests.data.corpora import byte_tokens, tokens_of
from tests.data.test_prepare import write_files
from tests.tiny import logged, tiny_config, write_corpus
from torchtitan_like import Trainer
from torchtitan_like.data.preparing import convert
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.layouts import parse_layout


def prepare_slowly(folder, data):
    """Each rank waits in its file until the other has one too, which a rank that did all the work would not pass."""
    done, tokenise = [], convert.tokenise

    def in_step(files, *arguments):
        dist.barrier()
        done.extend(os.path.basename(file.path) for file in files)
        tokenise(files, *arguments)

    convert.tokenise = in_step
    return tokens_of(folder, data), done


def test_ranks_split_the_preparing_and_each_gets_all_the_tokens(tmp_path):
    data, texts = write_files(tmp_path, 4)
    tiny_config(tmp_path)
    (first, by_first), (second, by_second) = run_ranks(2, prepare_slowly, tmp_path, data, timeout=120)
    assert first == second == byte_tokens(texts)
    assert len(by_first) == 2 and sorted(by_first + by_second) == sorted(os.listdir(data))


def train_all(configs):
    for config in configs:
        Trainer(config).train()


def test_validation_gives_the_same_figures_in_every_layout(tmp_path):
    settings = {"validation.enable": True, "validation.fraction": 0.1, "validation.freq": 1, "training.steps": 2}
    settings |= {"training.global_batch_size": 5, "data.document_masking": True, "checkpoint.enable": False}
    settings |= {"optimizer.name": "SGD", "optimizer.lr": 0.5}
    alone = tiny_config(tmp_path, settings, "alone")
    layouts = ("dp_shard=2", "tp=2", "pp=2", "cp=2")
    configs = [tiny_config(tmp_path, settings | parse_layout(layout).overrides(), layout) for layout in layouts]
    train_all([alone])
    run_ranks(2, train_all, configs)
    for key in ("val_loss", "val_bits_per_byte", "val_loss/corpus"):
        assert len(set(logged(alone, key))) == 2
        for config in configs:
            assert logged(config, key) == pytest.approx(logged(alone, key), rel=1e-5), config.job.dump_folder


def test_a_streamed_run_is_the_same_on_ranks_that_share_a_small_cache_and_replays(tmp_path, cli):
    for number in range(8):
        write_corpus(tmp_path / "data" / f"{number}.jsonl", documents=500, seed=number)
    settings = {"training.dataset_path": None, "data.sources": [{"path": str(tmp_path / "data"), "stream": True}]}
    settings |= {
        "training.exact": True,
        "training.seq_len": 256,
        "training.global_batch_size": 16,
        "training.steps": 12,
    }
    settings |= {"data.stream_window": 1, "model.args.n_layers": 1, "checkpoint.interval": 4}
    train_all([alone := tiny_config(tmp_path, settings, "alone")])
    settings |= {"data.cache_folder": str(tmp_path / "small"), "data.cache_max_gb": 1.1e-4, "data.num_workers": 1}
    run_ranks(2, train_all, [shared := tiny_config(tmp_path, settings, "shared")])
    assert logged(shared, "fingerprint") == logged(alone, "fingerprint") != []
    assert len(list(tmp_path.glob("small/streamed/*/shard.json"))) == 2
    assert cli("replay", tmp_path / "shared", "--step", 10)[0] == 0
