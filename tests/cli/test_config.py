import tomli

from tests.tiny import tiny_file
from torchtitan_like import load_config


def marked(printed):
    return [line.split()[0] for line in printed.splitlines() if "# REFUSED" in line]


def test_every_key_that_train_would_refuse_is_marked_and_the_rest_is_the_same_config(cli, tmp_path):
    settings = {
        "parallelism.tensor_parallel_degree": 4,
        "optimizer.groups": [{"pattern": "x"}],
        "training.dtype": "bfloat16",
    }
    settings |= {"model.converters": ["mx"], "job.dump_folder": "memory://bucket/run"}
    file = tiny_file(tmp_path, settings)
    status, printed, error = cli("config", file)
    expected = ["dump_folder", "converters", "dtype", "groups", "tensor_parallel_degree"]
    assert (status, marked(printed), error.count("train would refuse")) == (0, expected, len(expected))
    assert load_config(tomli.loads(printed)) == load_config(file)


def test_a_sound_config_has_no_mark_unless_the_ranks_do_not_suit_it(cli, tmp_path):
    file = tiny_file(tmp_path, {"parallelism.tensor_parallel_degree": 2})
    assert marked(cli("config", file)[1]) == []
    assert marked(cli("config", file, "--nproc", 3)[1]) == ["tensor_parallel_degree"]
    assert marked(cli("config", file, "--model.args.n_layer", 3)[1]) == ["n_layer"]


def test_each_axis_and_each_missing_file_gets_its_own_mark(cli, tmp_path):
    settings = {"parallelism.tensor_parallel_degree": 4, "parallelism.context_parallel_degree": 3}
    settings |= {"training.dataset_path": str(tmp_path / "no.txt"), "checkpoint.initial_load_path": "no_run"}
    settings |= {"validation.enable": True, "validation.sources": [{"path": str(tmp_path / "nor.txt")}]}
    expected = {"tensor_parallel_degree", "context_parallel_degree", "dataset_path", "initial_load_path", "sources"}
    found = marked(cli("config", tiny_file(tmp_path, settings))[1])
    assert {name.strip("[]").rpartition(".")[2] for name in found} == expected
