"""The library's real processors, with a byte-level tokenizer and tiny images. Templates are in the models' manner."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from torchtitan_like.data.images.library import NoVideo, without_video

NAMES = ("llava", "gemma3", "qwen2_5_vl", "qwen3_vl", "smolvlm", "idefics3")
_QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}


def template(image, start="", text="part.text"):
    """It takes only lists of parts, as several published templates do."""
    return (
        start + "{% for message in messages %}<turn>{{ message.role }}\n{% for part in message.content %}"
        "{% if part.type == 'image' %}{{ " + repr(image) + " }}{% elif part.type == 'text' %}{{ " + text + " }}"
        "{% endif %}{% endfor %}<end>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    )


def tiny_tokenizer(named=None, others=(), adds_bos=False):
    """Bytes, and two merges of line ends, which reach across the edge of Gemma's placeholder."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<bos>", "<eos>", "<turn>", "<end>", *(named or {}).values(), *others])
    if adds_bos:
        bos = [("<bos>", backend.token_to_id("<bos>"))]
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=bos)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>" if adds_bos else None,
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens=named or {},
        model_input_names=["input_ids", "attention_mask"],
    )


@without_video()
def tiny_processor(name):
    """Patches have 4 pixels a side. LLaVA's and Gemma's images, and SmolVLM's tiles, have 16."""
    if name == "llava":  # 16 tokens for an image.
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        return transformers.LlavaProcessor(
            images,
            tiny_tokenizer({"image_token": "<image>"}, adds_bos=True),
            patch_size=4,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=template("<image>\n"),
        )
    if name == "gemma3":  # 4 tokens.
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        return transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}),
            tiny_tokenizer(named, adds_bos=True),
            chat_template=template("<start_of_image>", "{{ bos_token }}", "part.text | trim"),
            image_seq_length=4,
        )
    if name in ("qwen2_5_vl", "qwen3_vl"):  # Up to 12 tokens, by the image's shape.
        size = {"shortest_edge": 8 * 8, "longest_edge": 24 * 32}
        return (transformers.Qwen3VLProcessor if name == "qwen3_vl" else transformers.Qwen2_5_VLProcessor)(
            transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, merge_size=2),
            tiny_tokenizer(_QWEN),
            video_processor=NoVideo(),
            chat_template=template("<|vision_start|><|image_pad|><|vision_end|>"),
        )
    named = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    named |= {"global_image_token": "<global-img>", "end_of_utterance_token": "<end>", "video_token": "<video>"}
    tokenizer = tiny_tokenizer(named, [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)])
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    options = {"image_seq_len": 4, "chat_template": template("<image>")}  # For each of up to 5 tiles.
    if name == "idefics3":  # The first SmolVLM has this processor.
        return transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, **options)
    return transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessorPil(**sizes), tokenizer, NoVideo(), **options
    )
