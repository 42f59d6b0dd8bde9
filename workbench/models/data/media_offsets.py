"""Map the image and video tensors of a vision-language batch to its samples.

Processors concatenate all images, or all their patches, along the first axis. The placeholder tokens in
`input_ids` tell how many belong to each sample.
"""

from collections.abc import Mapping
from typing import Any

import torch

# For each modality: the config's placeholder token, the pixels, their grid, and other per-item fields.
_MODALITIES = (
    ("image_token_id", "pixel_values", "image_grid_thw", ("image_sizes", "pixel_attention_mask")),
    ("video_token_id", "pixel_values_videos", "video_grid_thw", ("second_per_grid_ts",)),
)
_BATCHED_NDIM = 5  # (samples, images or frames, channels, height, width)


def compute_media_offsets(kwargs: Mapping[str, Any], config: Any) -> dict[str, list[int]]:
    """Return, for each concatenated tensor, each sample's first index along axis 0, then its length."""
    offsets: dict[str, list[int]] = {}
    for token_attribute, pixels_name, grid_name, item_fields in _MODALITIES:
        token_id, pixels = getattr(config, token_attribute, None), kwargs.get(pixels_name)
        if token_id is None or not torch.is_tensor(pixels) or "input_ids" not in kwargs:
            continue
        token_counts, grid = (kwargs["input_ids"] == token_id).sum(1), kwargs.get(grid_name)
        has_batch_length = grid is None and len(pixels) == len(token_counts)
        if has_batch_length and pixels.ndim == _BATCHED_NDIM:
            continue
        ends, total = token_counts.cumsum(0) * len(pixels), max(1, int(token_counts.sum()))
        is_proportional = bool(token_counts.any()) and not (ends % total).any()
        item_ends = pixel_ends = ends // total
        if grid is not None:
            grid_ends = torch.cat([grid.new_zeros(1), grid.prod(1).cumsum(0)])
            is_proportional = is_proportional and bool(torch.isin(pixel_ends, grid_ends).all())
            item_ends = torch.searchsorted(grid_ends, pixel_ends)
        if not is_proportional:
            if has_batch_length:
                continue
            raise ValueError(
                f"Cannot assign {pixels_name} of shape {tuple(pixels.shape)} to the samples, which have "
                f"{token_counts.tolist()} placeholder tokens. Pass the processor's output "
                "without truncation, or one image per sample."
            )
        offsets[pixels_name] = [0, *pixel_ends.tolist()]
        for name in (grid_name, *item_fields):
            if torch.is_tensor(kwargs.get(name)):
                offsets[name] = [0, *item_ends.tolist()]
    return offsets
