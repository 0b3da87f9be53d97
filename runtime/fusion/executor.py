"""The interface through which the pipeline fuses a frame on any device."""

from typing import NamedTuple, Protocol

from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.inference.runner import Runner

# It is a `LazyImage` only if it is on the GPU.
FusedImage = Image | I420Planes | LazyImage


class OutputFormat(NamedTuple):
    """The form in which a frame's consumer prefers it: YUV or BGR, and on the GPU or the host."""

    is_yuv: bool = False
    is_on_gpu: bool = False


class Executor(Protocol):
    """Warps the thermal image, runs the model, and applies its result to the visible image."""

    @property
    def runner(self) -> Runner:
        """The runner of the model."""

    def preconvert_image(self, image: LazyImage, output_format: OutputFormat) -> None:
        """Convert `image` to the pixel format that `fuse` will need. `image` caches the result."""

    def fuse(self, params: FusionParams, output_format: OutputFormat) -> FusedImage:
        """Return the fused image, in `output_format` where that saves a conversion.

        It has the size of `params.crop` or, if it is already letterboxed, `params.output_size`.
        """
