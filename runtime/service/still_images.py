"""The implementation of `duskfuse fuse`: fusing image files and DICOM series."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from duskfuse.runtime import medical
from duskfuse.runtime.cameras.formats.still_images import ImageFile
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.constants import BUILTIN_PREFIX, DEFAULT_MODEL
from duskfuse.runtime.core.errors import InputError, require_extra
from duskfuse.runtime.core.files import check_output_path
from duskfuse.runtime.core.image_files import is_image_path, match_images, write_image
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.core.threads import map_parallel
from duskfuse.runtime.fusion.fuser import Fuser
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class FuseOptions:
    """The options of `duskfuse fuse`, other than those that are passed on to `Fuser`.

    Attributes:
        thermal_path: The first input: an image, a directory of images or a DICOM series.
        visible_path: The second input, of the same type.
        output_path: An image file or a directory. A trailing slash selects a directory, so this
            is not a `Path`.
        model: The model, or None for `densexmer` with DICOM and `DEFAULT_MODEL` otherwise.
        use_clahe: Whether to apply CLAHE to grayscale inputs.
        use_rigid_registration: Whether to register the second image to the first.
        rig: A rig whose preprocessing and alignment apply to the images.
        registered: Whether the two inputs are already aligned.
        overwrite: Whether to replace an existing output.
    """

    thermal_path: Path
    visible_path: Path
    output_path: str
    model: str | None
    use_clahe: bool
    use_rigid_registration: bool
    rig: str | None
    registered: bool
    overwrite: bool


def fuse_files(options: FuseOptions, **fuser_options: Any) -> int:
    """Fuse the pairs that `options` names, and return their count.

    An output directory receives one PNG file per pair. `fuser_options` holds the `backend`,
    `precision` and `strength` of `Fuser`.

    Raises:
        InputError: The options conflict, the inputs do not pair, or the output is unwritable.
        UnavailableError: The input is DICOM and the `medical` extra is not installed.
    """
    thermal_path = options.thermal_path
    visible_path = options.visible_path
    dicom_paths = medical.find_dicom_files(thermal_path) or medical.find_dicom_files(visible_path)
    if options.rig and (dicom_paths or options.use_clahe or options.use_rigid_registration):
        raise InputError(
            "--rig cannot be combined with DICOM input, --clahe or --register. Remove --rig."
        )
    rig = Rig.open(options.rig) if options.rig else None

    # Both dictionaries are keyed by the stem of the output file.
    pair_loaders: dict[str, Callable[[], tuple[Image, Image]]]
    pair_paths: dict[str, tuple[Path, ...]] = {}
    input_paths = [thermal_path, visible_path]
    if dicom_paths:
        with require_extra("medical", "Reading DICOM"):
            from duskfuse.runtime.medical.dicom import match_slices
        slice_loaders = match_slices(
            thermal_path, visible_path, options.use_rigid_registration, options.registered
        )
        # Outputs are numbered, because DICOM file names may contain a patient's name.
        pair_loaders = {f"{number:04d}": loader for number, loader in enumerate(slice_loaders, 1)}
        model = options.model or f"{BUILTIN_PREFIX}densexmer"
        should_register = False  # `match_slices` has applied the option.
    else:
        matched_paths = match_images(thermal_path, visible_path)
        pair_paths = {paths[1].stem: paths for paths in matched_paths}
        pair_loaders = {
            name: partial(read_image_pair, *paths, allow_aspect_mismatch=options.registered)
            for name, paths in pair_paths.items()
        }
        input_paths += [path for paths in matched_paths for path in paths]
        model = options.model or DEFAULT_MODEL
        should_register = options.use_rigid_registration

    output_path = Path(options.output_path)
    is_directory_output = (
        len(pair_loaders) > 1
        or output_path.is_dir()
        or options.output_path.endswith(("/", os.sep))
        or (visible_path.is_dir() and not is_image_path(output_path))
    )
    if is_directory_output == is_image_path(output_path):
        expected = "a directory" if is_directory_output else "an image file such as fused.png"
        raise InputError(f"--out is {options.output_path}; expected {expected} for these inputs.")
    bundle = Bundle.open(model)
    check_output_path(output_path, options.overwrite, input_paths)
    # Large models need much memory per frame and parallelize well, so they use one worker.
    worker_count = (
        min(get_cpu_count(), 8, len(pair_loaders)) if bundle.manifest.has_supported_kernels else 1
    )
    threads_per_worker = get_cpu_count() // worker_count
    worker_state = threading.local()

    def fuse_with_pipeline(thermal: LazyImage, visible: LazyImage) -> Image:
        if not hasattr(worker_state, "pipeline"):
            worker_state.pipeline = Pipeline(
                rig,
                model=bundle,
                registered=options.registered,
                threads=threads_per_worker,
                is_live=False,
                **fuser_options,
            )
        return worker_state.pipeline.process_still_images(thermal, visible).fused

    def fuse_with_fuser(thermal: Image, visible: Image) -> Image:
        if not hasattr(worker_state, "fuser"):
            worker_state.fuser = Fuser(bundle, **fuser_options, threads=threads_per_worker)
        if should_register:
            transform = medical.estimate_rigid_transform(thermal, visible)
            visible = medical.apply_rigid_transform(visible, transform)
        if options.use_clahe:
            thermal = medical.apply_clahe(thermal)
            visible = medical.apply_clahe(visible)
        return worker_state.fuser.fuse(thermal, visible)

    def fuse_pair(name: str) -> Image:
        if paths := pair_paths.get(name):
            visible_file = ImageFile(paths[1], False)
            # A file that embeds both images needs alignment, as a rig's cameras do.
            if rig or (paths[0] == paths[1] and visible_file.embedded_thermal):
                return fuse_with_pipeline(ImageFile(paths[0], True), visible_file)
        return fuse_with_fuser(*pair_loaders[name]())

    def write_fused_pair(name: str) -> None:
        fused = fuse_pair(name)
        if is_directory_output:
            output_path.mkdir(exist_ok=True)
        write_image(output_path / f"{name}.png" if is_directory_output else output_path, fused)

    return len(map_parallel(write_fused_pair, list(pair_loaders), worker_count))
