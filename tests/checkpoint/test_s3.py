"""Against a real S3 server, moto's, on loopback."""

import logging

import fsspec
import pytest

from tests.checkpoint.runs import At, assert_identical, build, live_state, saved_state, stop_at, train
from tests.tiny import logged
from torchtitan_like import ConfigError
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.errors import RunError


@pytest.fixture
def s3(monkeypatch, tmp_path):
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": environment["AWS_ENDPOINT_URL"]})
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    store = fsspec.filesystem("s3", use_listings_cache=False)
    store.server = server
    yield store
    server.stop()
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_run_on_s3_resumes_retires_and_recovers_from_damage(s3, tmp_path, unbroken, cli):
    s3.mkdir("bucket")
    settings = {"checkpoint.folder": "s3://bucket/my run/", "checkpoint.keep_latest_k": 2}
    train(tmp_path, settings, [stop_at(5)])
    shard = "bucket/my run/step-5/rank-00000.safetensors"
    s3.pipe(shard, s3.cat(shard)[::-1])
    assert cli("checkpoints", tmp_path / "run", "--check")[0] == 1

    resumed = build(tmp_path, settings, run="on another cluster")
    assert resumed.step == 4
    resumed.train()
    assert_identical(live_state(resumed), unbroken.state)
    assert_identical(saved_state("s3://bucket/my run"), unbroken.state)
    names = sorted(path.rpartition("/")[2] for path in s3.ls("bucket/my run"))
    assert names == [
        "aside-step-5-damaged",
        "history",
        "run_record.json",
        "status.json",
        "step-4",
        "step-6",
        "tokenizer",
    ]
    assert logged(resumed.config) == unbroken.losses
    assert len(s3.ls("bucket/my run/aside-step-5-damaged")) == 2
    saved = open_checkpoint("s3://bucket/my run/step-4")
    assert (saved.tokenizer_folder / "tokenizer.json").is_file()


def test_a_missing_bucket_is_refused_and_a_lost_store_is_reported(s3, tmp_path, capfd):
    with pytest.raises(ConfigError, match="checkpoint.folder: cannot write s3://mistyped"):
        build(tmp_path, {"checkpoint.folder": "s3://mistyped/run"})
    assert not s3.exists("mistyped")

    s3.mkdir("lost")
    lose = At(3, lambda trainer: (trainer.checkpointer.wait(), s3.server.stop()))
    with pytest.raises(RunError, match="s3://lost/run.*Step 6 is saved in .*unsent-checkpoint/step-6"):
        train(tmp_path, {"checkpoint.folder": "s3://lost/run"}, [lose])
    assert "Saving step 4 failed" in capfd.readouterr().err
    with pytest.raises(RunError, match="cannot list s3://lost/run"):  # Not a run without checkpoints.
        build(tmp_path, {"checkpoint.folder": "s3://lost/run", "checkpoint.enable": False})
