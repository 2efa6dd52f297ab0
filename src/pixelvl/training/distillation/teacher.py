"""The frozen ViT that provides the targets of the patches."""

from functools import partial

import torch
from torch import Tensor
from transformers import AutoModel, BaseImageProcessor

from modeling_haplovl.conversion.from_backbones import load_vit_config
from modeling_haplovl.layers.patch_embedding import remove_padding
from modeling_uvu.towers import run_tower
from pixelvl.models.tower_cache import TowerCache
from pixelvl.training.distillation.student import Student
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.backbones import load_tower_image_settings
from pixelvl_core.pretrained.loading import Location, load_pretrained
from pixelvl_core.tensor_transfer import to_device


class Teacher:
    """Encodes each tile separately, then merges and crops the features to the student's patch grid.

    Args:
        location: The ViT's directory or Hub id.
        student: The student, whose hidden size, patch size and tile size the ViT must have.
        image_processor: The student's image processor, whose normalization the ViT must have.
    """

    def __init__(self, location: Location, student: Student, image_processor: BaseImageProcessor) -> None:
        self.pre_config, config = student.config.pre_config, load_vit_config(location)
        actual = {
            "hidden_size": config.hidden_size,
            "patch_size": config.patch_size,
            "tile_patches": config.image_size // config.patch_size,
        }
        expected = {name: getattr(self.pre_config, name) for name in actual}
        for key, value in load_tower_image_settings(location).items():
            if key != "resample":
                actual[key], expected[key] = list(value), list(getattr(image_processor, key))
        if actual != expected:
            raise InputError(
                f"The teacher {str(location)!r} has {actual}, but the model has {expected}. "
                "Pass the ViT that the model was built from as --teacher."
            )
        self.vit = load_pretrained(AutoModel, location, config=config, dtype=student.model.dtype).requires_grad_(False)
        self.cache = TowerCache(None)

    def __call__(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return the [patches, hidden_size] features, in the order of the student's patches."""
        if "pixel_values" not in inputs:
            return torch.zeros(0, self.pre_config.hidden_size, device=self.vit.device)
        tile_size, grids = self.pre_config.tile_patches, inputs["image_grid_thw"][:, 1:]
        pixel_values = to_device(inputs["pixel_values"], self.vit.device)
        tile_grids = (grids // tile_size).tolist()
        tiles = [
            tile
            for view, (rows, columns) in zip(pixel_values.split(grids.prod(1).tolist()), tile_grids, strict=True)
            for tile in view.view(rows, tile_size, columns, tile_size, -1)
            .transpose(1, 2)
            .reshape(rows * columns, tile_size**2, -1)
        ]
        features = torch.stack(
            self.cache.run(partial(run_tower, self.vit), tiles, [(tile_size, tile_size)] * len(tiles))
        )
        views, view_features = features.split([rows * columns for rows, columns in tile_grids]), []
        for view, (rows, columns), size in zip(views, tile_grids, inputs["image_sizes"].tolist(), strict=True):
            canvas = (
                view.view(rows, columns, tile_size, tile_size, -1)
                .transpose(1, 2)
                .reshape(rows * tile_size, columns * tile_size, -1)
            )
            view_features.append(remove_padding(canvas, size, self.pre_config.max_grid_patches).flatten(0, 1))
        return torch.cat(view_features)
