"""A tiny config and processor for each image-text type of `transformers`.

A type gets its own processor where that runs without torchvision, and otherwise one that gives inputs of the same form.
"""

import copy
import dataclasses
import inspect
import re

import torch
import transformers
from PIL import Image
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tests.any_model.shrink import DEPTHS, tiny_fields
from tests.images.processors import template, tiny_tokenizer
from torchtitan_like.data.images.library import NoVideo, without_video
from torchtitan_like.models.transformers.library import dropout_rates

IMAGE_TYPES = list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
VOCABULARY, SIDE = 352, 32
_GRID, _FIXED = ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessorPil"), ("LlavaProcessor", "CLIPImageProcessorPil")

# Fields of any config within a type's, where it has them.
_ANYWHERE = {
    **dict.fromkeys(("projection_dim", "projector_hidden_size", "projection_hidden_size", "output_dim"), 64),
    **dict.fromkeys(("embed_dim", "alignment_intermediate_size", "merged_hidden_size", "image_token_embed_dim"), 64),
    **dict.fromkeys(("latent_channels", "base_channels", "output_channels", "num_embeddings", "codebook_size"), 32),
    **dict.fromkeys(("num_position_embeddings", "position_embedding_size", "resampler_head_dim"), 16),
    **dict.fromkeys(("mm_tokens_per_image", "num_query_tokens", "resampler_n_latents", "num_image_tokens"), 4),
    "query_pre_attn_scalar": 16,
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "image_grid_pinpoints": [[SIDE, 2 * SIDE], [2 * SIDE, SIDE]],
    "deepstack_visual_indexes": [0, 1],
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "channel_multiplier": [1, 1],
    "num_res_blocks": 1,
}


def _rope(*sections, **more):
    table = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {"text_config": {"rope_parameters": table, **more}}


def _vision(**fields):
    return {"vision_config": fields}


_WINDOWED, _MROPE, _EIGHTS = _vision(window_size=56), _rope(2, 3, 3), _vision(patch_size=8)
_INTERN = _vision(image_size=[SIDE, SIDE], patch_size=[8, 8])
_MUSE = _vision(pos_emb_height=4, pos_emb_width=4) | {"out_hidden_size": 256}
# With few heads, an indexer has ties among its scores, which the library breaks by the length of the row.
_OWN = {
    **dict.fromkeys(("glm46v", "glm4v", "glm_ocr", "glmga", "paddleocr_vl", "qwen2_vl", "cosmos3_edge"), _MROPE),
    **dict.fromkeys(("exaone4_5", "hyperclovax_vision_v2", "ovis2_5"), _WINDOWED),
    "qwen2_5_vl": _WINDOWED | _MROPE,
    **dict.fromkeys(("internvl", "qianfan_ocr"), _INTERN),
    **dict.fromkeys(("aya_vision", "cohere2_vision", "idefics3", "smolvlm", "step3p7"), _EIGHTS),
    **dict.fromkeys(("got_ocr2", "pp_chart2table"), _vision(patch_size=4)),
    "aria": {"projector_patch_to_query_dict": {4: 4}},
    "ernie4_5_vl_moe": _rope(3, 3, 2, moe_intermediate_size=[16, 16]),
    "gemma4": _vision(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2
    )
    | {"text_config": tiny_fields(CONFIG_MAPPING["gemma4_text"]) | {"vocab_size": VOCABULARY}},
    "glm4v_moe": _rope(2, 1, 1),
    "glm5_next": {"text_config": {"index_kpool": 2, "index_n_heads": 32}} | _vision(projection_intermediate_size=64),
    "granite4_vision": _EIGHTS
    | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1, 1, 2, 2]},
    "granite_docling": _vision(patch_size=4, scale_factor=4),
    "hy_v4_vl": _rope(2, 1, 1, index_n_heads=32) | _vision(max_image_size=128),
    "llama4": _vision(patch_size=8, intermediate_size=256, vision_output_dim=64)
    | {"text_config": {"attention_chunk_size": 32}},
    "muse_glimmer": _MUSE,
    **dict.fromkeys(("lighton_ocr", "mistral3", "mistral_large4"), _vision(image_size=64, patch_size=8)),
    "qwen2_5_omni_thinker": _WINDOWED | _MROPE | {"vision_start_token_id": 1},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "vipllava": {"vision_feature_layer": [-1, -2]},
}
_OWN["mistral_large4"] = _OWN["mistral3"] | {"text_config": {"index_n_heads": 32}}
_OWN["gemma4"]["text_config"] |= {"vocab_size_per_layer_input": VOCABULARY}
_OWN["llama4"]["vision_config"] |= {"projector_input_dim": 64, "projector_output_dim": 64}
_OTHER_PROCESSORS = {
    **dict.fromkeys(("mistral3", "mistral_large4"), ("LightOnOcrProcessor", "PixtralImageProcessorPil")),
    "kimi_k25": ("PaddleOCRVLProcessor", "PaddleOCRVLImageProcessorPil"),
    "ernie4_5_vl_moe": ("Qwen2_5_VLProcessor", "Ernie4_5_VLMoeImageProcessorPil"),
}


def _merged(table, changes):
    inner = {
        key: _merged(table[key], x) for key, x in changes.items() if key.endswith("config") and x and table.get(key)
    }
    return table | changes | inner


def _shrunk(config, fields, is_text):
    """An encoder has two layers."""
    names = {field.name for field in dataclasses.fields(config)}
    fields = fields | {name: value for name, value in _ANYWHERE.items() if name in names}
    if not is_text:
        fields |= {name: 2 for name in (*DEPTHS, "depth") if name in names}
    for name in config.sub_configs:
        if isinstance(fields.get(name), dict):
            inner = getattr(config(), name, None)
            fields[name] = _shrunk(type(inner), fields[name], name == "text_config") if inner else fields[name]
    return fields


def tiny_image_fields(kind):
    """A language model whose layers are alike has two, or three so that one comes after Qwen3-VL's added features."""
    cls = CONFIG_MAPPING[kind]
    fields = _merged(_shrunk(cls, tiny_fields(cls), is_text=True), copy.deepcopy(_OWN.get(kind, {})))
    text = cls(**copy.deepcopy(fields)).get_text_config(decoder=True).to_dict()
    by_layer = [value for key, value in text.items() if "layer" in key and isinstance(value, list)]
    is_even = all(len(set(map(str, each))) < 2 for each in by_layer) and "first_k_dense_replace" not in text
    if is_even and "num_hidden_layers" in fields.get("text_config", ()) and kind != "granite4_vision":
        fields["text_config"]["num_hidden_layers"] = 3 if "deepstack" in str(fields) else 2
    return fields


def picture(width, height):
    generator = torch.Generator().manual_seed(width)
    return Image.fromarray(torch.randint(256, (height, width, 3), generator=generator, dtype=torch.uint8).numpy())


def _first(value):
    return value[0] if isinstance(value, list | tuple) else value


def _image_processor(cls, config):
    """Its sizes are the encoder's, and an image has only a few tiles or patches."""
    vision, usual = getattr(config, "vision_config", None) or config, cls()
    patch = _first(getattr(vision, "patch_size", None) or getattr(vision, "spatial_patch_size", 16))
    merge = getattr(vision, "spatial_merge_size", None) or getattr(usual, "merge_size", None) or 1
    side, cell = _first(getattr(vision, "image_size", SIDE)), (patch * merge) ** 2
    wanted = {
        "patch_size": patch,
        "merge_size": merge,
        "min_pixels": 2 * cell,
        "max_pixels": 8 * cell,
        "max_patches": 2,
    }
    wanted |= {
        "temporal_patch_size": getattr(vision, "temporal_patch_size", getattr(vision, "patch_temporal", 1)),
        "max_image_tokens": 8,
    }
    wanted |= {"image_grid_pinpoints": _ANYWHERE["image_grid_pinpoints"], "min_image_tokens": 2, "max_soft_tokens": 70}
    wanted |= {"patch_size": patch * config.spatial_merge_size} if cls.__name__.startswith("Pixtral") else {}
    options = {key: x for key, x in wanted.items() if isinstance(getattr(usual, key, None), int | list)}
    for key in ("size", "crop_size", "max_image_size", "high_res_size"):
        if isinstance(size := usual.to_dict().get(key), dict):
            is_area = min(size.values()) > 2000 or max(size.values()) > 10**5
            options[key] = (
                {"shortest_edge": 2 * cell, "longest_edge": 8 * cell} if is_area else dict.fromkeys(size, side)
            )
    if "max_image_size" in options:
        options["size"] = {"longest_edge": 2 * side}
    return cls(**options)


def _tokenizer(cls):
    """It has each special token that the processor's code spells out, or asks a tokenizer for."""
    source = inspect.getsource(inspect.getmodule(cls))
    asked = set(re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source)) - {
        f"{x}_token" for x in ("bos", "eos", "pad", "add_bos", "add_eos")
    }
    spelled = sorted(set(re.findall(r"[\"'](<[^<>{}\s\"']+>|\[IMG\w*\])[\"']", source)))
    spelled += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return tiny_tokenizer({name: f"<{name}>" for name in sorted(asked)}, spelled)


@without_video()
def _processor(names, config, count):
    """`count` is the tokens for an image, where the processor is told that."""
    cls, images = getattr(transformers, names[0]), _image_processor(getattr(transformers, names[1]), config)
    vision = getattr(config, "vision_config", None) or config
    wanted = dict.fromkeys(("image_seq_length", "image_seq_len", "num_image_tokens", "num_query_tokens"), count)
    wanted |= {"video_processor": NoVideo(), "patch_size": _first(getattr(vision, "patch_size", 16))}
    wanted |= {
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", "default"),
    }
    wanted |= {"spatial_merge_size": getattr(config, "spatial_merge_size", 1), "img_size": SIDE}
    wanted |= {"downsample_factor": getattr(config, "downsample_factor", 1)}
    wanted |= {"downsample_rate": config.downsample_rate} if hasattr(config, "downsample_rate") else {}
    if names == _FIXED:
        wanted |= {
            "patch_size": images.crop_size["height"],
            "num_additional_image_tokens": count,
            "vision_feature_select_strategy": "default",
        }
    taken = inspect.signature(cls.__init__).parameters
    wanted |= {"feature_extractor": transformers.Gemma4AudioFeatureExtractor()} if "feature_extractor" in taken else {}
    processor = cls(
        image_processor=images, tokenizer=_tokenizer(cls), **{k: x for k, x in wanted.items() if k in taken}
    )
    processor.chat_template = template(f"{processor.image_token} ")
    return processor


def _with_ids(fields, config, processor):
    """The config's special tokens become the processor's, or else ones that no text has."""
    fields, spare = dict(fields), iter(range(VOCABULARY - 1, 0, -1))
    for key, value in config.to_dict().items():
        if (
            key.endswith(("token_id", "token_index"))
            and type(value) is int
            and not key.startswith(("bos", "eos", "pad"))
        ):
            name = key.replace("_index", "_id")
            found = (getattr(owner, name, None) for owner in (processor.tokenizer, processor))
            fields[key] = next((id for id in found if type(id) is int), None) or next(spare)
    ids = processor(text=[str(processor.image_token)], images=[[picture(96, 64)]], add_special_tokens=False)
    if not set(ids["input_ids"][0]) & {
        fields.get("image_token_id"),
        fields.get("image_token_index"),
    } or "image_token" not in str(fields):
        key = "image_token_index" if "image_token_index" in fields else "image_token_id"
        fields[key] = int(max(ids["input_ids"][0], key=list(ids["input_ids"][0]).count))
    return fields


def _build(kind, fields):
    config = CONFIG_MAPPING[kind](**copy.deepcopy(fields))
    for owner, name in dropout_rates(config):
        setattr(owner, name, 0.0)
    with torch.device("meta"):
        size = sum(
            weight.numel() for weight in AutoModelForImageTextToText.from_config(copy.deepcopy(config)).parameters()
        )
    if size > 10**7:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32)


def tiny_model(kind):
    """Returns the library's model, a processor whose results it takes, and whether that is the type's own."""
    fields = tiny_image_fields(kind)
    config = CONFIG_MAPPING[kind](**copy.deepcopy(fields))
    takes = inspect.signature(
        getattr(transformers, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[kind]).forward
    ).parameters
    other = (
        _FIXED
        if "image_grid_thw" not in takes
        else _GRID
        if "mm_token_type_ids" in takes
        else ("Exaone4_5_Processor", _GRID[1])
    )
    other = _OTHER_PROCESSORS.get(kind, other)
    own = PROCESSOR_MAPPING_NAMES.get(kind), (IMAGE_PROCESSOR_MAPPING_NAMES.get(kind) or {}).get("pil") or other[1]
    errors = []
    for names in dict.fromkeys([own, other] if own[0] else [other]):
        model = None
        for count in (4, 1, 5, 16):
            try:
                processor = _processor(names, config, count)
                model = model or _build(kind, _with_ids(fields, config, processor))
                inputs = processor(text=[f"a{processor.image_token}b"], images=[[picture(96, 64)]], return_tensors="pt")
                with torch.no_grad():
                    model(**inputs, use_cache=False)
                return model, processor, names[0] == own[0]
            except Exception as error:
                if count == 4:
                    errors.append(error)
                if "match" not in str(error):
                    break
    raise ExceptionGroup(kind, errors)
