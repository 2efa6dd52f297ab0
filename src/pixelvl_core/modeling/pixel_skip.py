"""A skip connection from pixels to image tokens, around a frozen tower that discards them. It is not in the papers."""

import torch
from torch import Tensor, nn

from pixelvl_core.media.patch_features import FEATURE_COUNT, get_feature_basis, get_feature_scales
from pixelvl_core.tensor_transfer import to_device


class PixelSkip(nn.Module):
    """Adds a zero-initialized linear projection of each image token's patch features to the token.

    A token receives only its own patch, so the next patch, which is its target, does not leak.

    Args:
        hidden_size: The language model's hidden size.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden_size, FEATURE_COUNT), requires_grad=False)

    def forward(self, tokens: Tensor, features: Tensor) -> Tensor:
        # Scaling by each token's RMS lets one learning rate suit every model.
        rms = tokens.detach().float().square().mean(-1, keepdim=True).sqrt()
        projected = nn.functional.linear(features.to(self.weight), self.weight).to(tokens.device)
        return tokens + (rms * projected).to(tokens.dtype)


def compute_token_features(merged_patches: Tensor, merge_size: int, patch_size: int) -> Tensor:
    """Compute the input of `PixelSkip`.

    The features keep their natural relative amplitudes, since amplified weak terms would add more noise than signal.

    Args:
        merged_patches: [tokens, merge_size**2 * patch_size**2 * 3] normalized pixels.
        merge_size: The side of a token, in patches.
        patch_size: The side of a patch, in pixels.

    Returns:
        [tokens, FEATURE_COUNT] features.
    """
    basis = get_feature_basis(merge_size * patch_size) * get_feature_scales()
    basis = basis.view(merge_size, patch_size, merge_size, patch_size, 3, FEATURE_COUNT)
    basis = basis.transpose(1, 2).reshape(-1, FEATURE_COUNT).to(merged_patches.dtype)
    return merged_patches @ to_device(basis, merged_patches.device)
