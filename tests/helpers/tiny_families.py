"""A tiny random model of each stock family, with its real classes and the settings that its publisher ships."""

import json
from importlib.resources import files

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import tiny

LAYERS = tiny.LAYERS
QWEN_MEDIA_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_BOX_TOKENS = ["<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"]
SMOLVLM_TOKENS = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
SMOLVLM_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

# As in current tokenizers, a run of line breaks is one word, so "\n\n" becomes one token.
_WORD_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CORPUS = "system user assistant Be helpful. What colour is it? red green blue white\n\n"


def read_trl_template(name):
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def build_template(turn_start, turn_end, image, video, prompt):
    """For the families whose template TRL does not ship. As in LLaVA's, nothing marks an answer."""
    return (
        f"{{% for m in messages %}}{turn_start}{{% for p in m.content %}}"
        f"{{{{ {{'image': {image!r}, 'video': {video!r}}}.get(p.type, p.text) }}}}{{% endfor %}}{turn_end}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def build_chatml_template(image, video):
    return build_template("<|im_start|>{{ m.role }}\n", "<|im_end|>\n", image, video, "<|im_start|>assistant\n")


def create_tokenizer(special_tokens, eos_token="<|im_end|>", bos_token=None, **named_tokens):
    backend = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(_WORD_PATTERN), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    tokens = ["<pad>", "<|im_start|>", "<|im_end|>", eos_token, bos_token, *special_tokens, *named_tokens.values()]
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=list(dict.fromkeys(filter(None, tokens))),
        show_progress=False,
    )
    backend.train_from_iterator([_CORPUS], trainer)
    roles = {"eos_token": eos_token, "pad_token": "<pad>", "bos_token": bos_token}
    return hf.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=named_tokens, **roles)


def create_text_settings(tokenizer, **settings):
    token_ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": len(tokenizer), "initializer_range": 0.1}
    return LAYERS | token_ids | sizes | settings


def build_smolvlm(model_type):
    tokenizer = create_tokenizer(SMOLVLM_TOKENS, "<end_of_utterance>")
    config = hf.AutoConfig.for_model(
        model_type,
        vision_config={**LAYERS, "image_size": 64, "patch_size": 8},
        text_config=tiny.create_text_config("llama", tokenizer),
        scale_factor=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    sizes = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}
    if model_type == "idefics3":
        image_processor = hf.Idefics3ImageProcessor(**sizes)
        return config, hf.Idefics3Processor(image_processor, tokenizer, 4, read_trl_template("idefics3"))
    parts = (hf.SmolVLMImageProcessor(**sizes), tokenizer, hf.SmolVLMVideoProcessor(**sizes))
    return config, hf.SmolVLMProcessor(*parts, 4, read_trl_template("smolvlm"))


def build_qwen(model_type):
    family = model_type.removesuffix("_moe")
    is_qwen2, has_linear_attention = family.startswith("qwen2"), family in ("qwen3_5", "qwen4")
    tokenizer = create_tokenizer([*QWEN_MEDIA_TOKENS, *QWEN_BOX_TOKENS, "<|endoftext|>"])
    tokenizer.add_tokens([hf.AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = create_text_settings(tokenizer, rope_parameters=rope)
    patch_size = 14 if is_qwen2 else 16
    vision = {"depth": 2, "num_heads": 4, "hidden_size": 32, "patch_size": patch_size}
    vision |= {"embed_dim": 32} if family == "qwen2_vl" else {"intermediate_size": 64, "out_hidden_size": 32}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 56, "fullatt_block_indexes": [1]}
    if family == "qwen3_vl":
        vision["deepstack_visual_indexes"] = [0]
    if has_linear_attention:
        text |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text["eos_token_id"] = tokenizer.convert_tokens_to_ids("<|endoftext|>")  # and not the template's end token
        rope["partial_rotary_factor"] = 0.25
    if family == "qwen4":
        text |= {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_head_dim": 8}
    if model_type != family:
        text |= EXPERTS | ({"shared_expert_intermediate_size": 16} if has_linear_attention else {})
    roles = ("vision_start", "vision_end", "image", "video")
    media_ids = tokenizer.convert_tokens_to_ids(QWEN_MEDIA_TOKENS)
    token_ids = {f"{role}_token_id": token_id for role, token_id in zip(roles, media_ids, strict=True)}
    config = hf.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **token_ids)

    def create_size_settings(minimum, maximum):
        return {"patch_size": patch_size, "size": {"shortest_edge": minimum, "longest_edge": maximum}}

    if is_qwen2:
        processor_class = hf.Qwen2VLProcessor if family == "qwen2_vl" else hf.Qwen2_5_VLProcessor
        image_processor = hf.Qwen2VLImageProcessor(**create_size_settings(3136, 12_845_056))
        video_processor = hf.Qwen2VLVideoProcessor(**create_size_settings(3136, 12_845_056))
    else:
        processor_class = hf.Qwen3VLProcessor
        image_processor = hf.Qwen2VLImageProcessor(**create_size_settings(65_536, 16_777_216))
        video_processor = hf.Qwen3VLVideoProcessor(**create_size_settings(4096, 25_165_824))
    template = {"qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5_think", "qwen4": "qwen3_8"}.get(family, "qwen2_5_vl")
    return config, processor_class(image_processor, tokenizer, video_processor, read_trl_template(template))


def build_gemma3(model_type):
    named_tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = create_tokenizer(["<start_of_turn>", "<end_of_turn>"], "<eos>", "<bos>", **named_tokens)
    window = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    config = hf.Gemma3Config(
        text_config=create_text_settings(tokenizer, **window),
        vision_config={**LAYERS, "image_size": 64, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in named_tokens.items()},
    )
    image_processor = hf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return config, hf.Gemma3Processor(image_processor, tokenizer, read_trl_template("gemma3"), image_seq_length=4)


def build_gemma4(model_type):
    """`gemma4` is E2B, with its audio tower and shared keys. `gemma4_unified` has the 12B's template and mask."""
    named_tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named_tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    turn_tokens = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|video|>"]
    tokenizer = create_tokenizer(turn_tokens, "<eos>", "<bos>", **named_tokens)
    text = create_text_settings(tokenizer, sliding_window=8, global_head_dim=16, final_logit_softcapping=3.0)
    text["layer_types"] = ["sliding_attention", "full_attention"]
    token_ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in named_tokens.items()}
    token_ids["eoa_token_index"] = token_ids.pop("eoa_token_id")
    token_ids["video_token_id"] = tokenizer.convert_tokens_to_ids("<|video|>")
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    if model_type == "gemma4_unified":
        text["use_bidirectional_attention"] = "vision"
        vision = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32}
        config = hf.Gemma4UnifiedConfig(text_config=text, vision_config=vision, **token_ids)
        parts = (hf.Gemma4UnifiedAudioFeatureExtractor(), hf.Gemma4UnifiedImageProcessor(**sizes), tokenizer)
        video_processor = hf.Gemma4UnifiedVideoProcessor(**sizes)
        return config, hf.Gemma4UnifiedProcessor(*parts, video_processor, chat_template=read_trl_template("gemma4_v10"))
    text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "layer_types": [*text["layer_types"], "full_attention"]}
    text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
    vision = LAYERS | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    vision |= {"patch_size": 4, "position_embedding_size": 256, "use_clipped_linears": True}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    config = hf.Gemma4Config(text_config=text, vision_config=vision, audio_config=audio, **token_ids)
    parts = (hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(**sizes), tokenizer)
    return config, hf.Gemma4Processor(*parts, hf.Gemma4VideoProcessor(**sizes), read_trl_template("gemma4_v5"))


def build_glm(model_type):
    """Its projector is inside the tower, and its template has no end token."""
    media_tokens = {
        f"{medium}{role}_token_id": f"<|{prefix}{medium}|>"
        for medium in ("image", "video")
        for role, prefix in (("", ""), ("_start", "begin_of_"), ("_end", "end_of_"))
    }
    turn_tokens = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"]
    tokenizer = create_tokenizer([*turn_tokens, *media_tokens.values()], "<|endoftext|>")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = create_text_settings(tokenizer, rope_parameters=rope)
    vision = {"depth": 1, "num_heads": 4, "hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 32}
    token_ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in media_tokens.items()}
    config = hf.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **token_ids)
    parts = (hf.Glm4vImageProcessor(), tokenizer, hf.Glm4vVideoProcessor())
    return config, hf.Glm4vProcessor(*parts, read_trl_template("glm5_3_flash"))


def build_llava(model_type):
    tokenizer = create_tokenizer(["<image>"], "</s>")
    vision = hf.CLIPVisionConfig(**LAYERS | {"num_hidden_layers": 3}, image_size=42, patch_size=14)
    settings = {"vision_config": vision, "text_config": tiny.create_text_config("llama", tokenizer)}
    settings["image_token_index"] = tokenizer.convert_tokens_to_ids("<image>")
    sizes = {"size": {"shortest_edge": 42}, "crop_size": {"height": 42, "width": 42}}
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    if model_type == "llava_next":
        canvases = {"image_grid_pinpoints": [[42, 84], [84, 42]]}
        image_processor = hf.LlavaNextImageProcessor(**sizes, **canvases)
        options["chat_template"] = read_trl_template("llava_next")
        return hf.LlavaNextConfig(**settings, **canvases), hf.LlavaNextProcessor(image_processor, tokenizer, **options)
    options["chat_template"] = build_template("{{ m.role | upper }}: ", " ", "<image>\n", "", "ASSISTANT:")
    return hf.LlavaConfig(**settings), hf.LlavaProcessor(hf.CLIPImageProcessor(**sizes), tokenizer, **options)


def build_llava_onevision(model_type):
    tokenizer, size = create_tokenizer(["<image>", "<video>"]), {"height": 44, "width": 44}
    canvases = {"image_grid_pinpoints": [[44 * rows, 44 * columns] for rows in (1, 2) for columns in (1, 2, 3)]}
    settings = {"vision_aspect_ratio": "anyres_max_3", "vision_feature_select_strategy": "full"}
    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(**LAYERS, image_size=44, patch_size=14, vision_use_head=False),
        text_config=tiny.create_text_config("qwen2", tokenizer),
        **{f"{name}_token_index": tokenizer.convert_tokens_to_ids(f"<{name}>") for name in ("image", "video")},
        **canvases | settings,
    )
    image_processor = hf.LlavaOnevisionImageProcessor(size=size, **canvases)
    parts = (image_processor, tokenizer, hf.LlavaOnevisionVideoProcessor(size=size))
    template = build_chatml_template("<image>\n", "<video>\n")
    return config, hf.LlavaOnevisionProcessor(*parts, 9, chat_template=template, **settings)


def build_internvl(model_type):
    named_tokens = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer, size = create_tokenizer([], video_token="<video>", **named_tokens), {"height": 56, "width": 56}
    config = hf.InternVLConfig(
        vision_config={**LAYERS, "image_size": [56, 56], "patch_size": [14, 14]},
        text_config=tiny.create_text_config("qwen2", tokenizer),
        image_token_id=tokenizer.context_image_token_id,
    )
    parts = (hf.GotOcr2ImageProcessor(size=size, max_patches=6), tokenizer, hf.InternVLVideoProcessor(size=size))
    return config, hf.InternVLProcessor(*parts, 4, build_chatml_template("<IMG_CONTEXT>\n", "<video>\n"))


# Every test of the families runs on these. `llava_next` represents `GenericFamily`.
BUILDERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), build_smolvlm),
    **dict.fromkeys(("qwen3_vl", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen4"), build_qwen),
    "gemma3": build_gemma3,
    "gemma4": build_gemma4,
    "llava": build_llava,
    "llava_onevision": build_llava_onevision,
    "internvl": build_internvl,
    "llava_next": build_llava,
}
KNOWN_MODEL_TYPES = [model_type for model_type in BUILDERS if model_type != "llava_next"]
# These are tested only for their differences from the models above.
VARIANT_BUILDERS = {
    **dict.fromkeys(("qwen3_vl_moe", "qwen3_5_moe", "qwen4_moe"), build_qwen),
    **dict.fromkeys(("glm4v", "glm_ocr"), build_glm),
    "gemma4_unified": build_gemma4,
}

# The end tokens beside the tokenizer's, and the sampling defaults. None means that no file is published.
_GENERATION_SETTINGS = {
    "qwen2": (["<|endoftext|>"], {"do_sample": True, "temperature": 0.1, "top_k": 1, "repetition_penalty": 1.05}),
    "qwen3_vl": (["<|endoftext|>"], {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8}),
    "qwen3_5": None,
    "qwen4": None,
    "gemma3": (["<end_of_turn>"], {"do_sample": True, "top_k": 64, "top_p": 0.95}),
    "gemma4": (["<turn|>"], {"do_sample": True, "top_k": 64, "top_p": 0.95}),
    "": ([], {}),
}


def save_family(directory, model_type, dtype=torch.float32):
    torch.manual_seed(0)
    config, processor = (BUILDERS | VARIANT_BUILDERS)[model_type](model_type)
    model = hf.AutoModelForImageTextToText.from_config(config)
    if model_type == "gemma3":  # its projector is initialized to zero, which would hide the images
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.to(dtype).save_pretrained(directory)
    processor.save_pretrained(directory)
    hf.AutoProcessor.from_pretrained(directory).save_pretrained(directory)  # with what its tokenizer's class adds
    _save_generation_config(directory, model_type, processor.tokenizer)
    if model_type.startswith("qwen3_vl"):
        settings = json.loads((directory / "config.json").read_text())
        settings["text_config"]["dtype"] = settings.pop("dtype")
        (directory / "config.json").write_text(json.dumps(settings))
    if model_type.startswith("qwen3_5"):
        weights = load_file(directory / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2, dtype=dtype)}
        save_file(weights, directory / "model.safetensors", {"format": "pt"})
    (directory / "README.md").write_text("---\nlicense: gemma\n---\n")
    (directory / "LICENSE").write_text("Terms")
    return directory


def _save_generation_config(directory, model_type, tokenizer):
    (directory / "generation_config.json").unlink()
    settings = next(settings for prefix, settings in _GENERATION_SETTINGS.items() if model_type.startswith(prefix))
    if settings is not None:
        end_tokens, sampling = settings
        end_ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(end_tokens)]
        hf.GenerationConfig(eos_token_id=end_ids, pad_token_id=0, **sampling).save_pretrained(directory)
