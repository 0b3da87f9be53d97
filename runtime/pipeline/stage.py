"""The `Stage` interface, and the `FrameContext` that stages read and write."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from duskfuse.runtime.core.frames import (
    CameraFrame,
    DetectionResult,
    FramePair,
    Registration,
    State,
)
from duskfuse.runtime.core.geometry import IDENTITY_MATRIX, Matrix
from duskfuse.runtime.core.image_ops import Size
from duskfuse.runtime.fusion.executor import FusedImage, OutputFormat


@dataclass(eq=False)
class FrameContext:
    """The intermediate results for one output frame."""

    pair: FramePair
    output_format: OutputFormat = field(default_factory=OutputFormat)

    # Set by `PreprocessStage`.
    thermal: CameraFrame | None = None
    visible: CameraFrame | None = None
    thermal_state: State = State.OK
    visible_state: State = State.OK

    # Set by `AlignStage`, and refined by `ParallaxStage`.
    registration: Registration | None = None

    # Set by `OutputSizeStage`. `crop` selects rows and columns of the visible frame.
    output_size: Size = (0, 0)
    crop: tuple[slice, slice] = field(default_factory=lambda: np.s_[:, :])
    crop_size: Size = (0, 0)
    camera_from_output: Matrix = field(default_factory=lambda: IDENTITY_MATRIX)

    # Set by `FusionStage` or `OverlayStage`.
    image: FusedImage | None = None

    # Set by `DetectionStage`.
    detection_result: DetectionResult | None = None


class Stage:
    """One processing step, which owns its state and sees other stages only through the context."""

    def __call__(self, context: FrameContext) -> None:
        """Process one frame by updating `context` in place."""
        raise NotImplementedError

    def reset(self) -> None:
        """Discard the scene state from earlier frames, after a timestamp discontinuity."""

    def get_status(self) -> dict[str, Any]:
        """Return JSON-serializable status values. Any thread may call this method."""
        return {}
