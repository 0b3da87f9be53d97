"""The stage that fuses the region in which the two cameras' views overlap."""

from typing import Any

from duskfuse.runtime.core.geometry import Roi
from duskfuse.runtime.core.image_ops import MIN_DIMENSION_PX, Size, limit_size
from duskfuse.runtime.fusion.auto_executor import AutoExecutor
from duskfuse.runtime.fusion.fuser import Fuser
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.pipeline.stage import FrameContext, Stage


class FusionStage(Stage):
    """Sets `context.image` to the fused image if both cameras are up and aligned."""

    def __init__(self, fuser: Fuser, precision: str, tint: bool, is_live: bool) -> None:
        self._fuser = fuser
        self._is_live = is_live
        self._has_tint = tint
        self._max_size: Size | None = None
        self.executor = AutoExecutor(fuser, precision, is_live, tint)

    def __call__(self, context: FrameContext) -> None:
        if params := self._build_params(context):
            context.image = self.executor.fuse(params, context.output_format)

    def _build_params(self, context: FrameContext) -> FusionParams | None:
        if not (context.thermal and context.visible and context.registration):
            return None
        # Fusing more pixels than the output has would be wasted work.
        size = limit_size(context.crop_size, context.output_size)
        if self._is_live:  # A larger camera frame must not stall the stream for an engine build.
            self._max_size = self._max_size or size
            size = limit_size(size, self._max_size)
        top, left = (axis_slice.start or 0 for axis_slice in context.crop)
        crop = Roi(left, top, *context.crop_size, size)
        roi_origin, roi = crop.crop_around(context.registration.bounds, MIN_DIMENSION_PX)
        return FusionParams(
            context.thermal.lazy_image,
            context.visible.lazy_image,
            context.registration,
            crop,
            roi,
            roi_origin,
            context.output_size,
            is_feathered=context.crop[0].start is None,
            has_tint=self._has_tint,
            strength=self._fuser.strength,
        )

    def get_status(self) -> dict[str, Any]:
        runner = self.executor.runner
        return {
            "engine": str(runner),
            "strength": self._fuser.strength,
            "gpu_fault": runner.gpu_fault,
        }
