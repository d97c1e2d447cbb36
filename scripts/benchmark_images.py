"""The time of a step with images, beside a plain `transformers` loop over a LLaVA of the same shape.

The two take turns in one process, and the plain loop gets each batch that ours has just had. It takes the tokens
ready-made, and decodes and processes the images itself. Both are float32 and eager, with fused AdamW and clipping.

    python scripts/benchmark_images.py [--shape shapes wider] [--model vision transformers] [--steps 30]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from torchtitan_like import Callback, Trainer, load_config
from torchtitan_like.console import quiet
from torchtitan_like.data import load_tokenizer

PATCH, HEADS, IMAGE_ID = 8, 4, 257
WARM_UP = 3


class Shape(NamedTuple):
    dim: int
    """Of both the encoder and the decoder."""
    layers: int
    image_size: int
    seq_len: int
    rows: int


SHAPES = {"shapes": Shape(64, 2, 32, 160, 6), "wider": Shape(256, 4, 64, 256, 4)}


def save_llava(shape: Shape, folder: Path) -> None:
    """Write the config and the processor of a LLaVA that reads bytes."""
    shared = {"hidden_size": shape.dim, "num_hidden_layers": shape.layers, "num_attention_heads": HEADS}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            image_size=shape.image_size, patch_size=PATCH, intermediate_size=2 * shape.dim, hidden_act="gelu", **shared
        ),
        text_config=transformers.LlamaConfig(
            vocab_size=IMAGE_ID + 1, intermediate_size=3 * shape.dim, use_cache=False, **shared
        ),
        image_token_index=IMAGE_ID,
        vision_feature_layer=-1,
    )
    config.save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": "<image>"})
    side = shape.image_size
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
    transformers.LlavaProcessor(images, tokenizer, PATCH, "default", num_additional_image_tokens=1).save_pretrained(
        folder
    )


def our_settings(shape: Shape, model: str, folder: Path) -> dict[str, Any]:
    if model == "transformers":
        return {"name": model, "flavor": str(folder), "tokenizer": str(folder)}
    args = {"dim": shape.dim, "n_layers": shape.layers, "n_heads": HEADS, "image_size": shape.image_size}
    args |= {"vit_dim": shape.dim, "vit_layers": shape.layers, "vit_heads": HEADS, "vit_ffn_dim": 2 * shape.dim}
    return {"name": model, "flavor": "tiny", "args": args}


class PlainLoop(Callback):
    """It takes its own step after each of ours, and notes the processor time of both."""

    def __init__(self, folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder)
        self.model = transformers.LlavaForConditionalGeneration(config).train()
        self.processor = transformers.AutoProcessor.from_pretrained(folder).image_processor
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, fused=True)
        self.seconds: list[tuple[float, float, float]] = []
        """Our step, the plain one, and the part of that which reads the images."""
        self.since = time.process_time()

    def after_step(self, trainer: Any, result: Any) -> None:
        ours = time.process_time() - self.since
        (inputs, labels), corpus = result.batch.share, trainer.dataloader.corpus
        tokens = inputs["input"].masked_fill(inputs.get("image_slots", torch.tensor(0)) > 0, IMAGE_ID)
        images = [image for index in corpus.steps.samples(trainer.step) for image in corpus.sample(index).images]

        start = time.process_time()
        pixels = self.processor([image.pixels() for image in images], return_tensors="pt")
        reading = time.process_time() - start
        logits = self.model(input_ids=tokens, **pixels).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.since = time.process_time()
        self.seconds.append((ours, self.since - start, reading))


def measure(shape: Shape, model: str, steps: int) -> str:
    with tempfile.TemporaryDirectory() as folder, quiet():
        save_llava(shape, llava := Path(folder, "llava"))
        plain = PlainLoop(llava)
        training = {"dataset": "drawn-shapes-validation", "steps": WARM_UP + steps, "seq_len": shape.seq_len}
        training |= {"local_batch_size": shape.rows, "global_batch_size": shape.rows}
        training |= {"device": "cpu", "mixed_precision_param": "float32"}
        tables = {
            "job": {"dump_folder": f"{folder}/run"},
            "model": our_settings(shape, model, llava),
            "training": training,
            "compile": {"enable": False},
            "checkpoint": {"enable": False},
            "metrics": {"log_freq": 1000},
        }
        Trainer(load_config(tables), [plain]).train()
    times = plain.seconds[WARM_UP:]
    ours, theirs, reading = (1000 * statistics.median(each) for each in zip(*times, strict=True))
    low, middle, high = statistics.quantiles(plain / own for own, plain, _ in times)
    ratio = f"{middle:.2f} times as fast (quartiles {low:.2f} to {high:.2f})"
    return f"ours {ours:.0f} ms, plain {theirs:.0f} ms of which {reading:.0f} read images: {ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--model", nargs="+", choices=("vision", "transformers"), default=["vision", "transformers"])
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    for name in options.shape:
        for model in options.model:
            print(f"{name}, {model}: {measure(SHAPES[name], model, options.steps)}", flush=True)


if __name__ == "__main__":
    main()
