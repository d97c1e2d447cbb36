import hashlib
import json
import math
import pickle
import random
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.checkpoint.codec import decode, encode
from torchtitan_like.checkpoint.manifest import DTYPES, DamagedError, SavedState, parse_manifest
from torchtitan_like.checkpoint.tensor_file import raw_bytes
from torchtitan_like.checkpoint.writer import Block, Stager, Writer, merge_offers, offer, plan_writing
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location

WORDS = st.sampled_from(["../x", "/etc/passwd", "rank-0.safetensors\n", "F32", "U8", "$", "array", "O", "tensor"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.just("value"), inner, max_size=3),
    max_leaves=6,
)


def save(folder, tensors):
    Writer(Ranks(ParallelDims())).write(Location.at(folder), Stager(0, pin=False).copy(tensors), SavedState(step=1))
    return folder


def signed(body):
    """A manifest with a right checksum, as one that was made on purpose would have."""
    body = {key: value for key, value in body.items() if key not in ("checksum", "format_version")}
    checksum = hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    return json.dumps({"format_version": 1, "checksum": checksum, **body})


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("small") / "step-1", {"model/a": torch.ones(2, 3), "model/b": torch.ones(())})
    return folder, (folder / "manifest.json").read_text(), (folder / "rank-00000.safetensors").read_bytes()


def opens_or_is_refused(folder):
    try:
        saved = open_checkpoint(folder)
        assert all(saved.read_weight(name).numel() < 1000 for name in saved.weight_names)
        assert isinstance(saved.model_args, dict) and saved.config
    except (ConfigError, RunError) as error:
        assert len(str(error)) < 1000


def test_every_type_and_odd_shape_comes_back_exactly(tmp_path):
    noise = torch.randint(2, (48,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {name: noise.view(dtype).reshape(2, -1) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3), "strided": torch.arange(6.0).view(2, 3).t()}
    saved = open_checkpoint(save(tmp_path / "step-1", tensors))
    by_library = load_file(tmp_path / "step-1/rank-00000.safetensors")
    for key, tensor in tensors.items():
        for read in (saved.read(key), by_library.get(key, torch.ones(0, 3))):
            assert (read.dtype, read.shape, raw_bytes(read)) == (tensor.dtype, tensor.shape, raw_bytes(tensor))


def test_python_state_comes_back_with_its_types():
    state = {
        "random": random.Random(0).getstate(),
        "numpy": [np.random.default_rng(0).bit_generator.state, np.float64(0.1), np.arange(6).reshape(2, 3).T],
        "torch": [torch.tensor([1.5], dtype=torch.bfloat16), torch.tensor(3), torch.ones(0, 2)],
        (1, "key"): {2: b"\x00\xff", "$": {3}, None: deque([math.inf], maxlen=4)},
    }
    assert repr(decode(json.loads(json.dumps(encode(state, "state"), allow_nan=False)))) == repr(state)


def test_reading_a_checkpoints_config_imports_nothing_that_it_names(tmp_path):
    (tmp_path / "planted.py").write_text("raise AssertionError('imported')")
    run = SavedState(
        step=1, config={"job": {"custom_config_module": str(tmp_path / "planted.py")}, "noise": {"level": 2}}
    )
    Writer(Ranks(ParallelDims())).write(Location.at(tmp_path / "step-1"), Stager(0, pin=False).view({}), run)
    assert open_checkpoint(tmp_path / "step-1").config.noise.level == 2


def test_loading_unpickles_nothing(unbroken, monkeypatch):
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    saved = open_checkpoint(unbroken.run)
    assert len([saved.read(key) for key in saved.index]) == len(unbroken.state)
    with pytest.raises(DamagedError):
        decode({"$": "array", "value": ["O", [1], encode(bytes(8), "")]})


@pytest.mark.parametrize(
    "path", ["../rank-00000.safetensors", "/etc/passwd", "s3://b/k", "frozen-00000000/..", "..\\x"]
)
def test_a_manifest_cannot_point_outside_its_folder(small, path):
    body = json.loads(small[1])
    assert parse_manifest(signed(body).encode()).run.step == 1
    with_file = {**body, "files": [*body["files"], {**body["files"][0], "name": path}]}
    with_frozen = {**body, "run": {**body["run"], "frozen": {"folder": path, "checksum": ""}}}
    for forged in (with_file, with_frozen):
        with pytest.raises(DamagedError, match="should match pattern"):
            parse_manifest(signed(forged).encode())


def test_a_manifest_cannot_ask_for_more_memory_than_its_files_hold(small):
    body = json.loads(small[1])
    body["grids"][0]["cuts"] = [[0, 2**20], [0, 2**20]]
    with pytest.raises(DamagedError, match="larger than the files"):
        parse_manifest(signed(body).encode())
    with pytest.raises(DamagedError, match="not valid JSON"):
        parse_manifest(b"[" * 10**6)


def slots(node):
    """Every (container, key) of a JSON value."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@settings(max_examples=250)
@given(st.data(), JSON, st.booleans())
def test_any_edit_of_a_manifest_or_header_gives_a_value_or_a_clear_error(small, data, value, in_header):
    folder, body, shard = small[0], json.loads(small[1]), small[2]
    end = 8 + int.from_bytes(shard[:8], "little")
    header = json.loads(shard[8:end])
    container, key = data.draw(st.sampled_from(list(slots(header if in_header else body))))
    container[key] = value
    if in_header:
        text = json.dumps(header).encode()
        shard = len(text).to_bytes(8, "little") + text + shard[end:]
        body["files"][0] |= {"size": len(shard), "sha256": hashlib.sha256(shard).hexdigest()}
    (folder / "rank-00000.safetensors").write_bytes(shard)
    (folder / "manifest.json").write_text(signed(body))
    opens_or_is_refused(folder)


@given(st.binary(max_size=40) | JSON.map(lambda value: json.dumps(value).encode()))
def test_any_bytes_in_place_of_a_manifest_are_called_damaged(data):
    with pytest.raises(DamagedError):
        parse_manifest(data)


def test_a_thousand_ranks_write_each_block_once_and_share_their_grids():
    shards, replicas = 256, 4

    def plan_for(size):
        offers = {}
        for rank in range(size):
            block = Block("F32", (shards * 2, 4096), (rank % shards * 2, 0), (2, 4096))
            merge_offers(offers, offer(rank, 0, {f"w{layer}": block for layer in range(8)}))
        return plan_writing(offers, size)

    plan = plan_for(shards * replicas)
    assert {len(keys) for keys in plan.keys_by_rank} == {2}
    assert len(plan.grids) == replicas
    with pytest.raises(RunError, match="do not make one tensor"):
        plan_for(shards - 1)


@pytest.mark.gpu
@pytest.mark.parametrize("pin", [False, True])
def test_a_snapshot_of_gpu_tensors_is_a_copy_in_host_memory(pin):
    tensor = torch.arange(10**6, device="cuda")
    copy = Stager(0, pin).copy({"x": tensor}).data["x"]
    tensor.zero_()
    assert copy.is_pinned() == pin and torch.equal(copy, torch.arange(10**6))
