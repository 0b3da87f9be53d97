"""The stage that draws the rig's name and the timestamp on the output image."""

from anyascii import anyascii

from duskfuse.runtime.core.dates import to_datetime
from duskfuse.runtime.core.device_image import DeviceImage
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.pipeline.overlays import TextOverlay
from duskfuse.runtime.pipeline.stage import FrameContext, Stage

MAX_NAME_LENGTH = 40


class TimestampStage(Stage):
    """Draws `rig_name` and the pair's timestamp on `context.image`, on the host or the GPU."""

    def __init__(self, rig_name: str, is_live: bool) -> None:
        # The font has only ASCII glyphs.
        self._rig_name = " ".join(anyascii(rig_name).split())[:MAX_NAME_LENGTH]
        self._is_live = is_live

    def __call__(self, context: FrameContext) -> None:
        image = context.image
        text = f"{self._rig_name}  {format_timestamp(context.pair.stamp_ns, self._is_live)}"
        overlay = TextOverlay(text, context.output_size)
        if isinstance(image, DeviceImage):
            context.image = image.edit_regions(
                overlay.draw_text, lambda _: [], lambda plane: [overlay.get_box_region(plane)]
            )
        else:
            assert image is not None and not isinstance(image, LazyImage)
            overlay.draw_text(image[:3] if isinstance(image, I420Planes) else [image])


def format_timestamp(stamp_ns: int, is_live: bool) -> str:
    """Format `stamp_ns` as a UTC date and time, to a tenth of a second.

    Recorded input without a capture date is formatted as the offset from its start, `+HH:MM:SS.S`.
    """
    if date := to_datetime(stamp_ns, is_live):
        return f"{date:%Y-%m-%d %H:%M:%S}.{date.microsecond // 100_000} UTC"
    minutes, tenths = divmod(max(stamp_ns, 0) // 10**8, 600)
    return f"+{minutes // 60:02}:{minutes % 60:02}:{tenths / 10:04.1f}"
