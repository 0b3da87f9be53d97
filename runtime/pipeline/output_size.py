"""The stage that determines the output size, the crop and the output-to-camera transform."""

from functools import lru_cache

import numpy as np

from duskfuse.runtime.core.geometry import Matrix, make_scale_matrix, make_translation_matrix
from duskfuse.runtime.core.image_ops import Size, check_image_size, fit_size, get_centering_offset
from duskfuse.runtime.pipeline.stage import FrameContext, Stage

FALLBACK_OUTPUT_SIZE = 640, 480  # used until the first visible frame arrives


class OutputSizeStage(Stage):
    """Sets `output_size`, `crop`, `crop_size` and `camera_from_output` in the context.

    Args:
        size: The output size. If None, the first visible frame sets it.
        expected_size: The output size until that frame arrives, if known.
        should_crop: Whether to crop the output to the cameras' overlap.

    Raises:
        InputError: `size` is not a supported image size.
    """

    def __init__(self, size: Size | None, expected_size: Size | None, should_crop: bool) -> None:
        if size:
            check_image_size(size, "The output")
        self.size = size and (size[0], size[1])
        self._expected_size = expected_size or FALLBACK_OUTPUT_SIZE
        self._should_crop = should_crop

    def __call__(self, context: FrameContext) -> None:
        crop_size = self._select_crop(context)
        if not crop_size:
            context.output_size = self.size or self._expected_size
            return
        if context.visible and not self.size:
            self.size = crop_size
        default_size = crop_size if context.registration else self._expected_size
        context.output_size = self.size or default_size
        top, left = (axis_slice.start or 0 for axis_slice in context.crop)
        context.crop_size = crop_size
        context.camera_from_output = _compute_camera_from_output(
            left, top, crop_size, context.output_size
        )

    def _select_crop(self, context: FrameContext) -> Size | None:
        """Set `context.crop` and return its size, or None without any frame or registration."""
        registration = context.registration
        if not registration:
            camera_frame = context.visible or context.thermal
            return camera_frame.size if camera_frame else None
        if self._should_crop:
            context.crop = registration.overlap
        width, height = registration.sizes[1]
        rows, columns = context.crop
        return len(range(width)[columns]), len(range(height)[rows])


@lru_cache(maxsize=64)
def _compute_camera_from_output(left: int, top: int, crop_size: Size, output_size: Size) -> Matrix:
    """Invert the letterboxing, the resize, and the crop at `left` and `top`."""
    content_size = fit_size(crop_size, output_size)
    content_offset = get_centering_offset(content_size, output_size)
    content_from_output = make_translation_matrix(*np.negative(content_offset))
    crop_from_content = make_scale_matrix(crop_size, content_size)
    return make_translation_matrix(left, top) @ crop_from_content @ content_from_output
