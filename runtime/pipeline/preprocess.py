"""The stage that converts both captured frames to upright uint8 images."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from duskfuse.runtime.cameras.preprocessing import Preprocessor
from duskfuse.runtime.cameras.preprocessing.masking import MaskLayout
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.frames import CameraFrame, CapturedFrame, State
from duskfuse.runtime.pipeline.stage import FrameContext, Stage

CameraPreprocessor = Callable[[CapturedFrame], CameraFrame | None]


class PreprocessStage(Stage):
    """Sets each camera's frame and state in the context.

    Args:
        rig: The rig that configures both cameras.
        camera_names: The thermal and the visible camera's names in messages.

    Attributes:
        camera_preprocessors: The thermal and the visible preprocessing function. Both cache their
            results, because a slower camera's frame appears in several pairs, and because a reader
            that will drop no frame calls them in advance, in each camera's prefetch thread.
    """

    def __init__(self, rig: Rig, camera_names: tuple[str, str]) -> None:
        self.camera_preprocessors: list[CameraPreprocessor] = []
        for camera, name in zip((rig.thermal, rig.visible), camera_names, strict=True):
            masks = MaskLayout(camera, rig.get_aligned_size(is_thermal=camera is rig.thermal))
            preprocessor = Preprocessor(camera, name, masks)
            self.camera_preprocessors.append(
                partial(_preprocess_frame, preprocessor, WeakKeyDictionary())
            )

    def __call__(self, context: FrameContext) -> None:
        pair = context.pair
        preprocess_thermal, preprocess_visible = self.camera_preprocessors
        context.thermal = preprocess_thermal(pair.thermal) if pair.thermal else None
        context.visible = preprocess_visible(pair.visible) if pair.visible else None
        is_shutter_closed = pair.thermal and not context.thermal
        context.thermal_state = State.STALE if is_shutter_closed else pair.thermal_state
        context.visible_state = pair.visible_state


def _preprocess_frame(
    preprocessor: Preprocessor,
    cache: "WeakKeyDictionary[CapturedFrame, CameraFrame | None]",
    capture: CapturedFrame,
) -> CameraFrame | None:
    if capture not in cache:
        cache[capture] = preprocessor(capture)
    return cache[capture]
