import copy

import pytest
import torch
import transformers
from torch import nn

from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer, get_train_spec
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.nn import KVCache, Llama3Scaling

THEIR_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "layers": "model.layers",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "feed_forward": "mlp",
    "norm": "model.norm",
    "output": "lm_head",
    **{f"w{letter}": f"{letter}_proj" for letter in "qkvo"},
    **{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
}


def their_name(name):
    return ".".join(THEIR_NAMES.get(part, part) for part in name.split("."))


def their_llama(ours):
    args = ours.args
    rope = {"rope_type": "llama3", **vars(args.rope_scaling)} if args.rope_scaling else {"rope_type": "default"}
    config = transformers.LlamaConfig(
        vocab_size=args.vocab_size,
        hidden_size=args.dim,
        intermediate_size=args.ffn_dim,
        num_hidden_layers=args.n_layers,
        num_attention_heads=args.n_heads,
        num_key_value_heads=args.n_kv_heads,
        head_dim=args.head_dim,
        rms_norm_eps=args.norm_eps,
        tie_word_embeddings=args.tie_embeddings,
        rope_parameters={"rope_theta": args.rope_theta, **rope},
    )
    theirs = transformers.LlamaForCausalLM(config)
    theirs.load_state_dict({their_name(name): tensor.clone() for name, tensor in ours.state_dict().items()})
    return theirs


def random_llama(**changes):
    torch.manual_seed(0)
    scaling = Llama3Scaling(original_max_position_embeddings=32)
    shape = {"dim": 24, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16, "vocab_size": 50}
    model = Llama(LlamaArgs(**shape, rope_theta=100.0, rope_scaling=scaling, **changes))
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.3)
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_logits_and_gradients_equal_those_of_transformers(tied):
    ours = random_llama(tie_embeddings=tied)
    theirs, tokens, direction = their_llama(ours), torch.randint(50, (2, 40)), torch.randn(2, 40, 50)
    logits, expected = ours(tokens), theirs(tokens).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    logits.backward(direction)
    expected.backward(direction)
    for name, parameter in ours.named_parameters():
        wanted = theirs.get_parameter(their_name(name)).grad
        assert (parameter.grad - wanted).norm() < 1e-5 * wanted.norm(), name


def test_the_trainer_equals_a_plain_loop_over_transformers(tmp_path):
    """Microbatches, the chunked loss, clipping and AdamW without decay on norms, against none of our code."""
    settings = {"training.seq_len": 400, "training.global_batch_size": 5, "training.local_batch_size": 3}
    settings |= {"training.max_norm": 0.5, "optimizer.lr": 1e-2, "optimizer.weight_decay": 0.5}
    config = tiny_config(tmp_path, settings)
    batches = iter(Trainer(tiny_config(tmp_path, settings, "other")).dataloader)
    trainer = Trainer(config)
    theirs = their_llama(trainer.model_parts[0])
    trainer.train()

    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim == n], "weight_decay": 0.5 * (n - 1)} for n in (1, 2)
    ]
    betas = (config.optimizer.beta1, config.optimizer.beta2)
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=config.optimizer.eps)
    for lr, loss, norm in zip(*(logged(config, key) for key in ("lr", "loss", "grad_norm")), strict=True):
        inputs, labels = next(batches)
        expected = nn.functional.cross_entropy(theirs(inputs["input"]).logits.flatten(0, 1), labels.flatten())
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        assert norm == pytest.approx(nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).item(), rel=1e-4)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("flavor", "count"),
    {
        "1B": 1_235_814_400,
        "3B": 3_212_749_824,
        "8B": 8_030_261_248,
        "70B": 70_553_706_496,
        "405B": 405_853_388_800,
    }.items(),
)
def test_flavors_have_the_published_parameter_counts(flavor, count):
    with torch.device("meta"):
        model = Llama(copy.copy(get_train_spec("llama3").model_args[flavor]))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_a_masked_document_gives_the_logits_that_it_gives_alone():
    model, tokens = random_llama(), torch.randint(50, (1, 12))
    packed = model(tokens, document_ids=torch.tensor([[0] * 5 + [1] * 7]))
    torch.testing.assert_close(packed[:, 5:], model(tokens[:, 5:]), atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_cache_gives_the_logits_of_one_whole_pass():
    model, tokens, cache = random_llama(), torch.randint(50, (2, 12)), KVCache()
    pieces = [model(piece, cache=cache) for piece in tokens.split([3, 1, 6, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens), atol=1e-4, rtol=0)
