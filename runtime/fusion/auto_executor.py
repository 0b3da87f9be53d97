"""The choice between the two executors."""

import logging

from duskfuse.runtime.core.errors import CudaError, DuskfuseError
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.fusion.cpu_executor import CpuExecutor
from duskfuse.runtime.fusion.executor import Executor, FusedImage, OutputFormat
from duskfuse.runtime.fusion.graph.executor import GraphExecutor
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.inference.fusion_runner import FusionRunner
from duskfuse.runtime.inference.runner import Runner

log = logging.getLogger(__name__)


class AutoExecutor:
    """A `GraphExecutor` if `runner` is on a GPU, until its graph fails, and else a `CpuExecutor`.

    `has_tint` must be that of every frame's `FusionParams`.
    """

    def __init__(
        self, runner: FusionRunner, precision: str, is_live: bool = False, has_tint: bool = False
    ) -> None:
        self._cpu_executor = CpuExecutor(runner)
        self._executor: Executor = self._cpu_executor
        # The tint for any other model comes from `live`, which only `CpuExecutor` can add.
        if runner.is_on_gpu and (runner.bundle.manifest.has_supported_kernels or not has_tint):
            self._executor = GraphExecutor(runner, precision, is_live)
        self._has_fused = False

    @property
    def runner(self) -> Runner:
        """The current executor's runner."""
        return self._executor.runner

    def preconvert_image(self, image: LazyImage, output_format: OutputFormat) -> None:
        self._executor.preconvert_image(image, output_format)

    def fuse(self, params: FusionParams, output_format: OutputFormat) -> FusedImage:
        try:
            fused = self._executor.fuse(params, output_format)
        except DuskfuseError as error:
            # As in `Runner`, a GPU that fails after it has worked is no reason to fall back.
            has_gpu_failed = isinstance(error, CudaError) and self._has_fused
            if has_gpu_failed or self._executor is self._cpu_executor:
                raise
            log.warning("Warping and converting on the CPU, which is slower: %s", error)
            self._executor = self._cpu_executor
            fused = self._executor.fuse(params, output_format)
        self._has_fused = True
        return fused
