"""Every family against the stock model, run by its own processor on one unpadded row at a time."""

import copy

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

import tiny
from pixelvl.data.collator import ConversationCollator
from pixelvl.data.conversations import get_parts, to_conversation
from pixelvl.data.row_sizes import RowReader
from pixelvl.generation.batches import answer_batch
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference, load_model, load_processor
from pixelvl.models.batches import Batch
from pixelvl.models.chat.response_parser import ResponseParser, get_stop_token_ids
from pixelvl.models.chat.thinking import set_thinking_mode
from pixelvl.models.collation import slice_tokens
from pixelvl.models.families import get_model_family
from pixelvl.models.tower_cache import TowerCache
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer
from pixelvl_core.errors import InputError
from runs import PLAIN_SGD
from tiny_families import KNOWN_MODEL_TYPES, QWEN_BOX_TOKENS

FRAME_COUNT = 4
ATTENTION_OUTPUTS = ("out_proj", "attn.proj", "projection_layer", "o_proj.linear")
END_TOKENS = {"gemma3": "<end_of_turn>", "gemma4": "<turn|>"}  # where the template's is not the tokenizer's
for_known_families = pytest.mark.parametrize("model_type", KNOWN_MODEL_TYPES)


def create_conversations(processor):
    wide, tall, small = tiny.create_image(150, 70), tiny.create_image(60, 170, 1), tiny.create_image(64, 64, 2)
    conversations = [
        tiny.create_conversation(images=[wide], answer="red green"),
        tiny.create_conversation("Hi", answer="blue"),
        tiny.create_conversation(images=[tall, small], answer="white"),
        tiny.create_conversation(images=[small], answer="red")
        + tiny.create_conversation("What colour?", [wide], "green blue red"),
    ]
    if hasattr(processor, "video_processor"):
        conversations.append(tiny.create_conversation(videos=[tiny.create_frames(FRAME_COUNT)], answer="green"))
    return conversations


def collate_conversations(processor, conversations, **options):
    collator = ConversationCollator(processor, None, num_frames=FRAME_COUNT, **options)
    return collator([{"messages": conversation} for conversation in conversations])


def encode_with_stock_processor(processor, conversation, is_prompt=False):
    conversation, options = copy.deepcopy(conversation), {}
    for part in get_parts(conversation, "video"):
        part["video"] = np.stack(part["video"])
        metadata = VideoMetadata(FRAME_COUNT, fps=1, duration=FRAME_COUNT - 1, frames_indices=list(range(FRAME_COUNT)))
        options = {"do_sample_frames": False, "video_metadata": [[metadata]]}
    inputs = tiny.encode_conversations(processor, [conversation], is_prompt, **options)
    inputs.pop("video_metadata", None)
    return inputs


def test_each_answer_follows_stock_processor_prompt(model_type, model_directory):
    processor = load_processor(model_directory)
    set_thinking_mode(processor, False)
    reader, end_token = RowReader(processor, FRAME_COUNT), END_TOKENS.get(model_type, processor.tokenizer.eos_token)
    for conversation in create_conversations(processor) * 2:  # the second time, sizes come from the reader's cache
        sequences = reader.family.encode_answers(processor, reader.decode_media(conversation))
        token_count = sum(sequence.inputs["input_ids"].shape[1] for sequence in sequences)
        assert reader.measure_row(to_conversation({"messages": conversation})).tokens == token_count
        spans = []
        for inputs, _, mask in sequences:
            edges = mask.diff(prepend=mask.new_zeros(1), append=mask.new_zeros(1)).nonzero().view(-1, 2)
            spans += [(inputs, start, end) for start, end in edges.tolist()]
        for turn, (inputs, start, end) in zip(range(1, len(conversation), 2), spans, strict=True):
            expected = dict(encode_with_stock_processor(processor, conversation[:turn], is_prompt=True))
            assert inputs["input_ids"][:, :start].equal(expected["input_ids"])
            answer = processor.decode(inputs["input_ids"][0, start:end])
            assert answer.strip() == conversation[turn]["content"][0]["text"] + end_token
        torch.testing.assert_close(slice_tokens(inputs, slice(start)), expected, atol=0, rtol=0, check_dtype=False)


def test_control_tokens_in_text_are_escaped_and_images_are_normalized(tmp_path, model_directory):
    processor = load_processor(model_directory)
    special_tokens = {
        token_id: token.content
        for token_id, token in processor.tokenizer.added_tokens_decoder.items()
        if token.special and token.content not in QWEN_BOX_TOKENS
    }
    text = " ".join([*special_tokens.values(), "<video>"])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGBA", (64, 128), (0, 0, 0, 0)).save(tmp_path / "rotated.png", exif=exif)
    actual = collate_conversations(processor, [tiny.create_conversation(text, [tmp_path / "rotated.png"], text)])
    white_image = Image.new("RGB", (128, 64), "white")
    expected = collate_conversations(processor, [tiny.create_conversation("a", [white_image], "a")])
    assert actual["pixel_values"].equal(expected["pixel_values"])
    actual_ids, expected_ids = (
        [token_id for token_id in batch["input_ids"][0].tolist() if token_id in special_tokens]
        for batch in (actual, expected)
    )
    assert actual_ids == expected_ids
    assert text in processor.decode(actual["labels"][actual["labels"] >= 0])


@pytest.mark.parametrize("packing", [True, False])
def test_training_step_matches_stock_gradient_descent(tmp_path, model_directory, packing):
    processor, stock_model = (
        AutoProcessor.from_pretrained(model_directory),
        AutoModelForImageTextToText.from_pretrained(model_directory),
    )
    set_thinking_mode(processor, False)
    rows = [{"messages": conversation} for conversation in create_conversations(processor)]
    batches = [ConversationCollator(processor, None, num_frames=FRAME_COUNT)([row]) for row in rows]
    target_count = sum(int((batch["labels"] >= 0).sum()) for batch in batches)
    loss = sum(stock_model(**batch).loss * (batch["labels"] >= 0).sum() for batch in batches) / target_count
    loss.backward()

    options = PLAIN_SGD | {
        "max_steps": 1,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_frames": FRAME_COUNT,
    }
    model = AutoModelForImageTextToText.from_pretrained(model_directory)
    trainer = PixelSFTTrainer(model, PixelSFTConfig(tmp_path, packing=packing, **options), train_dataset=rows)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    assert type(model) is type(stock_model)
    expected = {
        name: parameter - 0.03 * (0 if parameter.grad is None else parameter.grad)
        for name, parameter in stock_model.named_parameters()
    }
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=2e-6, rtol=1e-5)


@for_known_families
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@torch.no_grad()
def test_packed_sequences_are_isolated_exactly_if_family_supports_packing(model_directory, backend):
    model, processor = (
        load_model(model_directory, attn_implementation={"text_config": backend}),
        load_processor(model_directory),
    )
    family, conversations = get_model_family(model.config), create_conversations(processor)

    def compute_later_states(seed):
        """Return the hidden states of the sequences after a first one that depends on `seed`."""
        first = tiny.create_conversation(images=[tiny.create_image(seed=seed)], answer="ab"[seed])
        batch = collate_conversations(processor, [first, *conversations])
        later_token_count = int(batch["attention_mask"][1:].sum())
        packed = Batch.from_dict(batch | {"position_ids": family.compute_position_ids(model, batch)}).pack()
        vlm = VisionLanguageModel(model, processor)
        if family.supports_packing:
            return vlm.compute_hidden_states(packed)[0, -later_token_count:]
        with pytest.raises(InputError, match="cannot be packed"):
            vlm.compute_hidden_states(packed)
        return model.model(**packed.inputs, use_cache=False).last_hidden_state[0, -later_token_count:]

    is_isolated = torch.allclose(compute_later_states(0), compute_later_states(1), atol=1e-6, rtol=0)
    assert is_isolated == family.supports_packing


@for_known_families
def test_cached_tower_features_preserve_loss_and_projector_gradients(model_directory):
    model, processor = load_model(model_directory).train(), load_processor(model_directory)
    family, tower_calls = get_model_family(model.config), []
    batch = collate_conversations(processor, create_conversations(processor))
    projector = [parameter for name, parameter in model.named_parameters() if family.get_part(name) == "projector"]
    tower = model.get_submodule(family.get_paths("vision_tower")[0])
    next(tower.children()).register_forward_hook(lambda *_: tower_calls.append(1))

    def compute_loss_and_gradients():
        loss = model(**batch).loss
        return loss, torch.autograd.grad(loss, projector)

    expected = compute_loss_and_gradients()
    with family.reuse_tower_features(model.model, TowerCache()):
        torch.testing.assert_close(compute_loss_and_gradients(), expected, atol=1e-5, rtol=1e-4)
        assert tower_calls
        tower_calls.clear()
        torch.testing.assert_close(compute_loss_and_gradients(), expected, atol=1e-5, rtol=1e-4)
    assert not tower_calls and model.get_submodule(family.get_paths("vision_tower")[0]) is tower


def generate_stock_answer(model, processor, conversation):
    inputs = encode_with_stock_processor(processor, conversation, is_prompt=True)
    parser = ResponseParser(processor, get_stop_token_ids(processor, model.generation_config))
    options = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": parser.stop_token_ids}
    output = model.generate(**inputs, max_new_tokens=5, **options)
    return parser.parse_tokens(output[0, inputs["input_ids"].shape[1] :].tolist()).answer


def test_interleaved_chats_match_uncached_generation(model_directory):
    model, processor = load_for_inference(model_directory, device="cpu", thinking=False)
    stock_model, lengths = AutoModelForImageTextToText.from_pretrained(model_directory), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].numel()))
    sessions, histories = [Chat(model, processor, max_new_tokens=5) for _ in range(2)], [[], []]
    for turn, image_count in enumerate((1, 0, 1, 0)):
        for index, (session, history) in enumerate(zip(sessions, histories, strict=True)):
            images = [tiny.create_image(70 + 80 * index, 100, turn)] * image_count
            lengths.clear()
            answer = session.ask("What colour is it?", images)
            history += tiny.create_conversation(images=images)
            assert answer == generate_stock_answer(stock_model, processor, history)
            is_full_prefill = (
                max(lengths) == encode_with_stock_processor(processor, history, is_prompt=True)["input_ids"].shape[1]
            )
            assert is_full_prefill == (image_count > 0 or get_model_family(model.config).cache_layout != "key_value")
            history += tiny.create_conversation(answer=answer)[1:]


@pytest.mark.parametrize("shares_images", [True, False])
def test_batched_answers_match_single_row_generation(model_directory, shares_images):
    model, processor = load_for_inference(model_directory, device="cpu", thinking=False)
    images = [tiny.create_image(150, 70), tiny.create_image(60, 170, 1)]
    if shares_images:
        conversations = [
            tiny.create_conversation(text, [image]) for text in ("Hi", "What colour is it?") for image in images
        ]
        conversations.append(tiny.create_conversation("Hi"))
    else:
        conversations = [conversation[:1] for conversation in create_conversations(processor)[:3]]
    expected = [
        generate_stock_answer(AutoModelForImageTextToText.from_pretrained(model_directory), processor, conversation)
        for conversation in conversations
    ]
    assert answer_batch(model, processor, conversations, max_new_tokens=5) == expected


@for_known_families
@pytest.mark.parametrize("size", [(64, 64), (150, 70), (60, 170), (131, 89)])
@pytest.mark.parametrize("media", ["image", "images", "video"])
@torch.no_grad()
def test_pixel_targets_align_with_token_receptive_fields(model_type, model_directory, size, media):
    """Without attention in the tower, a token's embedding depends only on the pixels that it covers."""
    model, processor = load_model(model_directory), load_processor(model_directory)
    if media == "video" and not hasattr(processor, "video_processor"):
        pytest.skip("The processor takes no videos")
    vlm = VisionLanguageModel(model, processor)
    family, embeddings = vlm.family, []
    for name, module in model.named_modules():
        if family.get_part(name) == "vision_tower" and name.endswith(ATTENTION_OUTPUTS):
            module.weight.zero_()
    family.get_language_model(model).register_forward_pre_hook(
        lambda _, args, kwargs: embeddings.append(kwargs["inputs_embeds"][0].clone()), with_kwargs=True
    )

    background = Image.new("RGB", size, (90, 90, 90))

    def embed_image(image):
        """Return the target patches, the input embeddings, and the index of each patch's token."""
        media_arguments = {
            "image": {"images": [image]},
            "images": {"images": [background, image]},
            "video": {"videos": [[background] * 2 + [image] * 2]},
        }
        conversation = tiny.create_conversation(answer="red", **media_arguments[media])
        batch = collate_conversations(processor, [conversation], return_pixel_patches=True)
        patches = batch.pop("pixel_patches")
        indices = torch.cat(vlm.pixel_state.get_pixel_predictor_indices(**batch)) + 1
        vlm.compute_hidden_states(Batch.from_dict(batch))
        return patches.float(), embeddings[-1], indices

    patches, original_embeddings, indices = embed_image(background)
    assert patches.unique().tolist() == [90] or model_type == "llava_onevision"  # which pads
    for x, y in ((0.43, 0.58), (0.6, 0.41)):
        left, top = round(x * size[0]), round(y * size[1])
        edited_image = background.copy()
        edited_image.paste((255, 0, 255), (left - 2, top - 2, left + 2, top + 2))
        new_patches, new_embeddings, _ = embed_image(edited_image)
        patch_changes = (new_patches - patches).abs().sum((1, 2, 3))
        is_changed = (new_embeddings - original_embeddings).abs().amax(1) > 1e-6
        # Resizing a view to 32 pixels per token spreads a small part of the change into adjacent patches.
        assert patch_changes.max() > 0
        assert is_changed[indices[patch_changes > 0.25 * patch_changes.max()]].all()
        if model_type != "llava_onevision":  # whose interpolated features have a wider receptive field
            assert (patch_changes[is_changed[indices]] > 0).all()
            assert is_changed.sum() == is_changed[indices].sum()


@pytest.mark.slow
def test_activation_checkpointing_preserves_update_and_skips_frozen_tower_backward(tmp_path, model_directory):
    processor = load_processor(model_directory)
    conversations, updates, requires_grad_flags = create_conversations(processor)[:2], [], []
    for checkpointing in (False, True):
        options = {"lora_parts": ["language_model"], "tower_cache_gb": 0, "activation_checkpointing": checkpointing}
        trainer = PixelSFTTrainer(
            load_model(model_directory),
            PixelSFTConfig(output_dir=tmp_path, **PLAIN_SGD | options),
            train_dataset=[{"messages": conversation} for conversation in conversations],
            processing_class=processor,
        )
        tower = trainer.vlm.transformers_model.get_submodule(trainer.vlm.family.get_paths("vision_tower")[0])
        for layer in (module for module in tower.modules() if isinstance(module, torch.nn.Linear)):
            layer.register_forward_hook(lambda _, __, output: requires_grad_flags.append(output.requires_grad))
        trainer.train()
        updates.append({name: weight for name, weight in trainer.model.named_parameters() if "lora_B" in name})
    assert requires_grad_flags and not any(requires_grad_flags) and any(weight.any() for weight in updates[0].values())
    torch.testing.assert_close(*updates)
