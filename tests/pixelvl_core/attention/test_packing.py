import pytest
import torch
from transformers import AutoConfig
from transformers.masking_utils import create_causal_mask

import tiny
from pixelvl.data.collator import ConversationCollator
from pixelvl.loading import load_model, load_processor
from pixelvl.models.batches import Batch
from pixelvl.training.pixel_supervision.targets import add_pixel_labels
from pixelvl_core.attention.packing import infer_packed_mask
from runs import TEXT_ROW


def pack_inputs(inputs):
    packed = Batch.from_dict(inputs).pack()
    return packed.inputs | {"labels": packed.labels, "pixel_labels": packed.pixel_labels}


@pytest.mark.parametrize(("backend", "checkpointing"), [("sdpa", False), ("sdpa", True), ("eager", False)])
@pytest.mark.parametrize("model_directory", ["uvu_dir", "haplo_dir", "warm_dir"])
def test_packed_batch_matches_unpacked_loss_and_gradients(request, model_directory, backend, checkpointing):
    model_directory = request.getfixturevalue(model_directory)
    model = load_model(model_directory, attn_implementation=backend).train()
    if checkpointing:
        model.activation_checkpointing_enable()
    rows = [
        *tiny.create_colour_rows(2),
        TEXT_ROW,
        {**TEXT_ROW, "images": tiny.create_frames(2), "videos": [tiny.create_frames(3)]},
    ]
    collate = ConversationCollator(
        load_processor(model_directory), None, assistant_only_loss=False, return_pixel_patches=True
    )

    def compute_gradients(batches, prepare_inputs):
        model.zero_grad()
        total_loss = 0
        for batch in map(collate, batches):
            add_pixel_labels(batch, model)
            loss = model(
                **prepare_inputs(batch), num_items_in_batch=100, num_pixel_items_in_batch=100, use_cache=False
            ).loss
            loss.backward()
            total_loss += loss.detach()
        return total_loss, {
            name: tensor.grad.clone() for name, tensor in model.named_parameters() if tensor.grad is not None
        }

    torch.testing.assert_close(
        compute_gradients([rows], pack_inputs), compute_gradients([[row] for row in rows], dict), atol=1e-5, rtol=1e-4
    )


def test_packed_mask_materializes_only_non_causal_samples(model):
    config, positions = model.config.text_config, torch.tensor([[0, 1, 0, 1, 2]])
    blocks, packed = torch.tensor([[-1, -1, 0, 0, -1]]), infer_packed_mask(config, None, positions)
    mask = create_causal_mask(config, torch.zeros(1, 5, 1), packed, None, block_sequence_ids=blocks)
    assert mask.lengths == [2, 3] and mask.masks[0] is None
    assert ["".join(".x"[is_visible] for is_visible in row) for row in mask.masks[1][0, 0].tolist()] == [
        "xx.",
        "xx.",
        "xxx",
    ]


def test_packing_keeps_a_sliding_window(uvu_dir):
    window = {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    config = AutoConfig.from_pretrained(uvu_dir)
    config.text_config.update(window)
    model, samples = load_model(uvu_dir, config=config), [torch.arange(10, 19), torch.arange(20, 27)]
    expected = torch.cat([model(tensor[None]).logits for tensor in samples], 1)
    positions = torch.cat([torch.arange(len(tensor)) for tensor in samples])[None]
    torch.testing.assert_close(model(torch.cat(samples)[None], position_ids=positions).logits, expected)
    assert not torch.allclose(load_model(uvu_dir)(samples[0][None]).logits, expected[:, :9], atol=1e-3)
