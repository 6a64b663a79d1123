"""Copy views to a device without waiting for it."""

import functools

import torch

from lfzoo.ops.views import Views


def upload_views(views: Views, device: torch.device) -> Views:
    """Return a contiguous copy of `views` on `device`. The source may be reused at once."""
    pixels = views.pixels
    if device.type != "cuda" or not pixels.is_cpu:
        copy = pixels.to(device, copy=True, memory_format=torch.contiguous_format)
        return Views(copy, views.offsets)
    # torch caches pinned blocks, and reuses one when its last transfer has completed.
    staging = torch.empty(pixels.shape, dtype=pixels.dtype, device="cpu", pin_memory=True)
    staging.copy_(pixels)
    upload_stream = _get_upload_stream(device)
    if upload_stream is None:
        return Views(staging.to(device, non_blocking=True), views.offsets)
    with torch.cuda.stream(upload_stream):
        pixels = staging.to(device, non_blocking=True)
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(upload_stream)
    pixels.record_stream(compute_stream)
    return Views(pixels, views.offsets)


@functools.cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Return a stream whose copies overlap with kernels, or None on a device without streams."""
    try:
        return torch.cuda.Stream(device)
    except RuntimeError:
        return None
