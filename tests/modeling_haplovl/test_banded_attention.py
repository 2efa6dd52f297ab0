import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, StaticCache

import tiny
from modeling_haplovl.layers import banded_attention, mixed_mask
from pixelvl.loading import load_model, load_processor


class MaxMaskSizeTracker(TorchDispatchMode):
    """Records the tracker storage size of any boolean tensor, so that broadcast views do not count."""

    max_size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.bool:
            self.max_size = max(self.max_size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.slow
def test_long_video_matches_eager_attention_without_dense_mask(monkeypatch, model_directory, cache, padded):
    for module in (banded_attention, mixed_mask):
        monkeypatch.setattr(module, "MAX_BAND_SIZE", 8)
    monkeypatch.setattr(banded_attention, "_MIN_BLOCK_SIZE", 4)
    chats = [tiny.create_conversation(images=[tiny.create_image()], videos=[tiny.create_frames(16)])]
    if padded:
        chats.append(tiny.create_conversation(videos=[tiny.create_frames(3)]))
    inputs, model = tiny.encode_conversations(load_processor(model_directory), chats), load_model(model_directory)
    is_token = inputs["attention_mask"].bool()
    caches = {"none": None, "dynamic": DynamicCache(), "static": StaticCache(model.config, is_token.shape[1] + 9)}
    with torch.no_grad():
        expected = load_model(model_directory, attn_implementation="eager")(**inputs, use_cache=False).logits
        with MaxMaskSizeTracker() as tracker:
            logits = model(**inputs, cache=caches[cache], use_cache=cache != "none").logits
    torch.testing.assert_close(logits[is_token], expected[is_token], atol=1e-5, rtol=1e-5)
    assert tracker.max_size <= is_token.numel() * 16 < is_token.shape[1] ** 2 / 3
