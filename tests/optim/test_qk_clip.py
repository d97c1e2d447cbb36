"""QK-clip makes the updates of a plain loop around `transformers`, in every layout, or is refused."""

import pytest
import torch
import transformers

from tests.distributed.layouts import assert_same, check_layouts
from tests.families import GPT_OSS, MTP, QWEN3, QWEN3_NEXT
from tests.hub.models import importing, save_random_llama, tensors_in
from tests.optim.replayed import Watch
from tests.preferences.pairs import write_records
from tests.tiny import logged, tiny_config
from torchtitan_like import Callback, ConfigError, Trainer
from torchtitan_like.engine import resolve
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.layouts import parse_layout

LIMIT = 1.5
CLIPPED = {"optimizer.qk_clip": LIMIT, "optimizer.name": "Muon", "model.args.init_std": 0.2}
PLAIN_SGD = {"optimizer.name": "SGD", "optimizer.lr": 0.05, "optimizer.weight_decay": 0.0, "training.max_norm": 0.0}
PLAIN_SGD |= {"lr_scheduler.decay_ratio": 0.0, "training.steps": 2, "training.local_batch_size": 2}


class Batches(Callback):
    def on_train_start(self, trainer):
        self.seen = []

    def before_update(self, trainer, result):
        self.seen.append(result.batch.share)


def padded(folder):
    """Samples of unequal length, whose padding must not count."""
    records = [{"prompt": "pq"[n % 2] * (1 + n % 3), "completion": "abcdef"[n % 6 :]} for n in range(12)]
    return {"training.dataset_path": str(write_records(folder / "padded.jsonl", records))}


def save_random_deepseek(folder):
    save_random_llama(folder)
    for file in folder.glob("model*"):
        file.unlink()
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "first_k_dense_replace": 2, "intermediate_size": 40}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 12}
    shape |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10, "vocab_size": 261}
    model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**shape, initializer_range=0.3))
    model.save_pretrained(folder)
    return model


def clip_plainly(attention, factors):
    """As in the Kimi K2 report, and with the whole factor on a query whose key is shared."""
    factors = factors[:, None, None]
    if hasattr(attention, "kv_b_proj"):
        queries, keys = (x.weight.data.unflatten(0, (4, -1)) for x in (attention.q_b_proj, attention.kv_b_proj))
        queries[:, :6] *= factors.sqrt()
        keys[:, :6] *= factors.sqrt()
        queries[:, 6:] *= factors
    elif attention.num_key_value_groups > 1:
        attention.q_proj.weight.data.unflatten(0, (4, -1)).mul_(factors)
    else:
        for linear in (attention.q_proj, attention.k_proj):
            linear.weight.data.unflatten(0, (4, -1)).mul_(factors.sqrt())


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (save_random_llama, "llama3"),
        (lambda folder: save_random_llama(folder, num_key_value_heads=4), "transformers"),
        (save_random_deepseek, "deepseek_v3"),
    ],
    ids=["grouped", "a key for each head", "latent"],
)
def test_the_weights_are_those_of_a_plain_loop(tmp_path, cli, save, name):
    theirs, largest, limit = save(tmp_path / "base"), {}, {"deepseek_v3": 4.0}.get(name, 7.0)
    settings = PLAIN_SGD | padded(tmp_path) | {"optimizer.qk_clip": limit, "model.name": name}
    Trainer(config := importing(tmp_path, tmp_path / "base", settings), [batches := Batches()]).train()
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0

    def attend(module, q, k, v, mask, scaling, **_):
        k, v = (x.repeat_interleave(4 // x.shape[1], dim=1) for x in (k, v))
        logits = (q @ k.mT * scaling).masked_fill(~seen, -torch.inf)
        largest[module] = logits.detach().transpose(1, 2)[is_real].amax((0, 2))
        return (logits.softmax(-1) @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("noting", attend)
    theirs.set_attn_implementation("noting")
    optimizer, counts = torch.optim.SGD(theirs.parameters(), lr=0.05), []
    for inputs, labels in batches.seen:
        is_real = (labels != -100).flip(1).cumsum(1).flip(1) > 0
        seen = torch.ones(16, 16, dtype=torch.bool).tril()
        torch.nn.functional.cross_entropy(theirs(inputs["input"]).logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        for attention, logits in largest.items():
            clip_plainly(attention, (limit / logits).clamp(max=1))
        counts.append(sum(int((logits > limit).sum()) for logits in largest.values()))
    assert not is_real.all() and 0 < counts[0] < 8 and logged(config, "qk_clip/heads") == counts
    torch.testing.assert_close(tensors_in(tmp_path / "out"), dict(theirs.state_dict()), atol=1e-4, rtol=0)


def test_every_axis_clips_as_one_process_does(tmp_path):
    common = CLIPPED | padded(tmp_path) | {"optimizer.name": "SGD", "training.steps": 2}
    equal_heads = common | {"model.args.n_kv_heads": 4}
    cases = {layout: (layout, equal_heads) for layout in ("dp_shard=2", "tp=2", "cp=2", "pp=2")}
    cases["recomputed"] = ("tp=2", equal_heads | {"activation_checkpoint.mode": "full"})
    cases["latent, with later blocks"] = ("tp=2", common | MTP)
    cases["windows and biases"] = ("dp_shard=2,ep=2", common | GPT_OSS)
    assert_same(check_layouts(tmp_path, cases))
    for run in tmp_path.glob("alone-*"):
        assert logged(tiny_config(tmp_path, run=run.name), "qk_clip/heads")[0] > 0


def last_weights(configs):
    watches = [Watch() for _ in configs]
    for config, watch in zip(configs, watches, strict=True):
        Trainer(config, [watch]).train()
    return [watch.last for watch in watches]


def test_an_exact_run_has_the_bits_of_one_process(tmp_path):
    exact = CLIPPED | {"training.exact": True, "training.local_batch_size": 1, "checkpoint.enable": False}
    alone, *split = (
        tiny_config(tmp_path, exact | parse_layout(layout).overrides(), layout)
        for layout in ("dp_shard=1", "dp_shard=2", "pp=2")
    )
    (wanted,) = last_weights([alone])
    for first, second in zip(*run_ranks(2, last_weights, split), strict=True):
        torch.testing.assert_close(first | second, wanted, rtol=0, atol=0)
    assert sum(logged(alone, "qk_clip/heads")) > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (QWEN3, "With QK-norm"),
        (QWEN3_NEXT, "With QK-norm"),
        ({"plugins.lora.rank": 2}, "frozen, as under LoRA"),
        ({"job.imports": ["tests.specs"], "model.name": "described", "model.args.init_std": None}, "no attention that"),
    ],
)
def test_a_model_whose_logits_it_could_not_bring_down_is_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        resolve(tiny_config(tmp_path, CLIPPED | settings))
