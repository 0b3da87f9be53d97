"""The stage that letterboxes the fused image, or renders a fallback image with a banner."""

from duskfuse.runtime.core.image_ops import letterbox_image
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.pipeline import overlays
from duskfuse.runtime.pipeline.stage import FrameContext, Stage


class OverlayStage(Stage):
    """Ensures that `context.image` exists and has the size `context.output_size`."""

    def __call__(self, context: FrameContext) -> None:
        if not (context.thermal and context.visible):
            context.image = overlays.render_degraded_image(context)
        elif context.image is None:
            visible_image = letterbox_image(context.visible.image, context.output_size)
            context.image = overlays.render_thermal_inset(visible_image, context.thermal.image)
        elif (fused := LazyImage.from_array(context.image)).size != context.output_size:
            context.image = letterbox_image(fused.get_pixels(), context.output_size)
