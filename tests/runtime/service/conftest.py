import cv2
import numpy as np
import pytest

from tests.fake_detectors import write_detector
from tests.helpers import (
    write_video,
)
from tests.runtime.service.event_helpers import RIG_TOML


@pytest.fixture(scope="session")
def pedestrian_command(tmp_path_factory):
    """The arguments that stream a video of one pedestrian crossing the zone `drive`.

    The pedestrian is missing from every seventh frame, and frame 3 has a false positive in the
    zone. The last two arguments select the detector.
    """
    directory = tmp_path_factory.mktemp("pedestrian")
    images = []
    for index in range(170):
        image = np.zeros((192, 320, 3), np.uint8)
        left = 150 if index == 3 else 3 * index - 30
        if index % 7:
            cv2.rectangle(image, (left, 80), (left + 20, 150), (0, 0, 255), -1)
        images.append(image)
    rig_path = directory / "rig.toml"
    rig_path.write_text(RIG_TOML)
    thermal_path = write_video(directory / "ir.mp4", [image[..., 0] for image in images])
    visible_path = write_video(directory / "vi.mp4", images)
    detector_path = write_detector(directory / "detector.onnx")
    return [
        *("stream", "--cam0", thermal_path, "--cam1", visible_path, "--rig", rig_path),
        *("--strength=0", "--out=null", "--detect", detector_path),
    ]
