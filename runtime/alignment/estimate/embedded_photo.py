"""Alignment of the thermal image and the photo stored in one file, such as a FLIR JPEG."""

from duskfuse.runtime.alignment.estimate.edge_alignment import align_from_edges
from duskfuse.runtime.alignment.estimate.edges import to_working_image
from duskfuse.runtime.alignment.geometry import make_alignment, make_identity_alignment
from duskfuse.runtime.cameras.rig import Alignment
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import CameraFrame
from duskfuse.runtime.core.geometry import Matrix


def align_embedded_photo(
    thermal: CameraFrame, photo: CameraFrame, photo_from_thermal: Matrix | None
) -> Alignment:
    """Align `thermal` to `photo` by their edges, or by the file's `photo_from_thermal` on failure.

    Edges are preferred because the matrix in the file's metadata is exact at only one distance.

    Raises:
        InputError: Edge alignment fails and `photo_from_thermal` is None.
    """
    sample = to_working_image(thermal.image), to_working_image(photo.lazy_image.to_gray())
    try:
        return align_from_edges([sample], make_identity_alignment(thermal.size, photo.size))
    except InputError as error:
        if photo_from_thermal is None:
            raise InputError(f"The file has no usable alignment metadata. {error}") from None
        return make_alignment(photo_from_thermal, thermal.size, photo.size)
