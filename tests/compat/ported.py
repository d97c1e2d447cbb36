"""A spec that keeps to torchtitan's conventions, and knows this project only through `compat`."""

import json
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention.flex_attention import and_masks

from torchtitan_like import compat
from torchtitan_like.parallel.pipeline import cut_stage

ATTENTION = {
    "sdpa": compat.ScaledDotProductAttentionWrapper,
    "flex": compat.FlexAttentionWrapper,
    "varlen": compat.VarlenAttentionWrapper,
}


@dataclass
class Args(compat.BaseModelArgs):
    vocab_size: int = 257
    n_layers: int = 3
    attn_type: str = "sdpa"
    fault: str = ""


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.inner, self.qkv = kind, ATTENTION[kind](), nn.Linear(16, 32, bias=False)

    def forward(self, x, masks):
        q, k, v = self.qkv(x).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], dim=1)
        if self.kind == "varlen":
            return x + self.inner(q, k, v, masks).view_as(x)
        options = {"block_mask": masks} if self.kind == "flex" else {}
        return x + self.inner(q, k, v, enable_gqa=True, **options).transpose(1, 2).flatten(2)


class Model(compat.ModelProtocol):
    def __init__(self, args):
        super().__init__(args)
        self.args, self.tok_embeddings = args, nn.Embedding(args.vocab_size, 16)
        self.layers = nn.ModuleDict({str(n): Layer(args.attn_type) for n in range(args.n_layers)})
        self.norm, self.output = nn.RMSNorm(16), nn.Linear(16, args.vocab_size, bias=False)
        if args.fault == "tied":
            self.output.weight = self.tok_embeddings.weight

    def init_weights(self, buffer_device=None):
        for parameter in self.parameters():
            compat.trunc_normal_(parameter, std=0.3)

    def get_attention_masks(self, input_batch, tokenizer, extra_inputs=None):
        if self.args.attn_type == "varlen":
            return compat.create_varlen_metadata_for_document(input_batch, tokenizer.eos_id)
        rule = and_masks(compat.get_causal_mask_mod(), compat.get_document_mask_mod(input_batch, tokenizer.eos_id))
        rows, length = input_batch.shape
        return compat.create_attention_mask(rule, rows, None, length, length)

    def forward(self, tokens, attention_masks=None):
        x = self.tok_embeddings(tokens) if self.tok_embeddings or self.args.fault == "always_embeds" else tokens
        x = x * 2 if self.args.fault == "scales" else x
        for layer in self.layers.values():
            x = layer(x, attention_masks)
        return self.output(self.norm(x)) if self.output else x


def parallelize(model, dims, config):
    compat.apply_ac(model, config.activation_checkpoint, op_sac_save_list=set(), base_folder="")
    names = config.training.mixed_precision_param, config.training.mixed_precision_reduce
    policy = MixedPrecisionPolicy(*(compat.TORCH_DTYPE_MAP[name] for name in names))
    for module in [*model.layers.values(), model] if dims.fsdp_enabled else ():
        fully_shard(module, mesh=dims.get_mesh("fsdp"), mp_policy=policy)
    return model


def stock_pipeline(model, parallel_dims, job_config, device, model_args, parallelize_fn, loss_fn):
    """Two stages on torch's own schedule, which finds their shapes by a trial pass."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, half = parallel_dims.index("pp"), len(model.layers) // 2
    part = parallelize_fn(cut_stage(model, [half, len(model.layers) - half], rank), parallel_dims, job_config)
    stage = PipelineStage(part, rank, 2, device, group=parallel_dims.get_group("pp"))
    return ScheduleGPipe(stage, 2, loss_fn=loss_fn), [part], rank == 0, rank == 1


def stock_zero_bubble(model, parallel_dims, job_config, device, model_args, parallelize_fn, loss_fn):
    from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

    rank, half = parallel_dims.index("pp"), len(model.layers) // 2
    parts = {index: cut_stage(model, [0, half, len(model.layers) - half, 0], index) for index in (rank, rank + 2)}
    group = parallel_dims.get_group("pp")
    stages = [
        PipelineStage(parallelize_fn(part, parallel_dims, job_config), index, 4, device, group=group)
        for index, part in parts.items()
    ]
    return ScheduleInterleavedZeroBubble(stages, 2, loss_fn=loss_fn), list(parts.values()), rank == 0, rank == 1


class Windows(torch.utils.data.IterableDataset):
    def __init__(self, ids, length):
        self.windows, self.done = torch.tensor(ids).unfold(0, length + 1, length), 0

    def __iter__(self):
        for window in islice(cycle(self.windows), self.done, None):
            self.done += 1
            yield {"input": window[:-1]}, window[1:]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def build_loader(dp_world_size, dp_rank, tokenizer, job_config):
    training = job_config.training
    lines = Path(training.dataset_path).read_text().splitlines()[dp_rank::dp_world_size]
    ids = [id for line in lines for id in tokenizer.encode(json.loads(line)["text"], add_bos=True, add_eos=True)]
    options = asdict(training.dataloader) | {"batch_size": training.local_batch_size}
    return compat.ParallelAwareDataloader(Windows(ids, training.seq_len), dp_rank, dp_world_size, **options)


SPEC = compat.TrainSpec(Model, {"small": Args()}, parallelize, compat.pipeline_llm, build_dataloader_fn=build_loader)
compat.register_train_spec("ported", SPEC)
compat.register_train_spec("own_schedule", replace(SPEC, pipelining_fn=stock_pipeline))
compat.register_train_spec("own_zero_bubble", replace(SPEC, pipelining_fn=stock_zero_bubble))
compat.register_train_spec("ported_model", replace(SPEC, build_dataloader_fn=compat.build_text_dataloader))
