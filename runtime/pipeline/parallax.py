"""The stage that corrects each frame's registration for parallax."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from duskfuse.runtime.alignment.parallax import ParallaxEstimator
from duskfuse.runtime.alignment.warp import HomographyRegistration
from duskfuse.runtime.inference.runner import Runner
from duskfuse.runtime.pipeline.stage import FrameContext, Stage

MIN_PARALLAX_PX = 0.5


class ParallaxStage(Stage):
    """Replaces `context.registration` with a parallax-corrected registration.

    If the alignment has no `parallax_px`, the stage does nothing and loads no model.

    Attributes:
        open_runner: Returns the parallax model's runner, which the first call creates.
        runner: That runner once a frame has needed it, and otherwise None.
    """

    def __init__(self, open_runner: Callable[[], Runner]) -> None:
        self.open_runner = cache(open_runner)
        self.runner: Runner | None = None
        self._estimator: ParallaxEstimator | None = None

    def __call__(self, context: FrameContext) -> None:
        registration = context.registration
        if not (
            context.thermal
            and context.visible
            and isinstance(registration, HomographyRegistration)
            and registration.alignment.parallax_px
        ):
            return self.reset()
        if not self._estimator or self._estimator.base_registration is not registration:
            scale = registration.sizes[1][0] / registration.alignment.visible_size_wh[0]
            parallax_px = np.multiply(registration.alignment.parallax_px, scale)
            if np.linalg.norm(parallax_px) < MIN_PARALLAX_PX:
                return None
            self.runner = self.open_runner()
            self._estimator = ParallaxEstimator(registration, parallax_px, self.runner)
        context.registration = self._estimator(
            context.thermal.lazy_image, context.visible.lazy_image
        )

    def reset(self) -> None:
        if self._estimator:
            self._estimator.reset()

    def get_status(self) -> dict[str, Any]:
        return {"parallax": self.runner and str(self.runner)}
