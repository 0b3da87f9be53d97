"""DICOM decoding, slice matching and rigid registration, on generated files."""

from functools import partial

import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from duskfuse import InputError
from duskfuse.runtime import medical
from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.core.image_ops import to_luma
from duskfuse.runtime.medical.dicom import match_slices, read_series
from tests.helpers import compute_max_difference, run_cli, run_expect_error

AXIAL_ORIENTATION = [1, 0, 0, 0, 1, 0]


def write_dicom(
    path, values, spacing_mm=(1, 1), origin_mm=(0, 0, 0), photometric="MONOCHROME2", **tags
):
    """Write `values` as an axial MR image of the patient Secret^Name. `tags` override defaults."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.MRImageStorage
    dataset.PatientName = "Secret^Name"
    dataset.set_pixel_data(values, photometric, 8 * values.itemsize)
    dataset.PixelSpacing = list(spacing_mm)
    dataset.ImagePositionPatient = list(origin_mm)
    dataset.ImageOrientationPatient = AXIAL_ORIENTATION
    dataset.SeriesInstanceUID = "1.2.3"
    dataset.update(tags)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_head_phantom():
    """Return a 96x96 image of a gray ellipse that contains a bright disk and a dark disk."""
    image = np.zeros((96, 96), np.uint8)
    cv2.ellipse(image, (48, 48), (30, 38), 0, 0, 360, 120, -1)
    cv2.circle(image, (38, 35), 8, 255, -1)
    cv2.circle(image, (58, 60), 6, 40, -1)
    return image


def read_first_slice(path):
    return read_series(path).slices[0].image


def test_rescale_window_and_monochrome1_decode_to_same_image(tmp_path):
    stored = make_head_phantom().astype(np.uint16)
    rescale_tags = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}
    window_tags = {"WindowCenter": [128, 9], "WindowWidth": [256, 9]}
    for path in [
        write_dicom(tmp_path / "scaled", stored * 4),
        write_dicom(tmp_path / "windowed", 2 * stored + 2048, **rescale_tags, **window_tags),
        write_dicom(tmp_path / "inverted", 1000 - stored, photometric="MONOCHROME1"),
    ]:
        assert compute_max_difference(read_first_slice(path), make_head_phantom()) <= 1


def test_fuses_series_by_position_in_color_without_leaking_patient_name(tmp_path):
    for name, z in (("IM3", 0), ("IM1", 4), ("IM2", 8), ("IM0", 40)):
        write_dicom(tmp_path / "mri" / f"Secret-{name}", make_head_phantom(), origin_mm=(0, 0, z))
    for name, z, rgb in (
        ("a.DCM", 8.5, (0, 0, 200)),
        ("b.DCM", 0.5, (200, 0, 0)),
        ("c.DCM", 4.5, (0, 200, 0)),
    ):
        pet_image = np.zeros((32, 16, 3), np.uint8)
        pet_image[20:23, 9:12] = rgb  # The center is at x = 20 + 4 * 10 and y = 10 + 2 * 21 mm.
        write_dicom(tmp_path / "pet" / name, pet_image, (2, 4), (20, 10, z), "RGB")
    (tmp_path / "pet/Thumbs.db").write_text("not DICOM")
    # In a subprocess, stderr also includes warnings and the output of native libraries.
    result = run_cli(
        "fuse", tmp_path / "pet", tmp_path / "mri", "--out", tmp_path / "out", "--clahe"
    )
    output_paths = sorted((tmp_path / "out").iterdir())
    images = [read_image(path) for path in output_paths]
    assert [image[52, 60].argmax() for image in images] == [2, 1, 0]
    for image in images:
        assert np.ptp(image[40, 40]) == 0  # Tissue without PET signal stays gray.
        assert image[2, 2].max() == 0  # The background stays black.
    assert "1 of 4 slices" in result.stderr
    assert "densexmer" in result.stderr
    assert "Secret" not in result.stderr
    for path in output_paths:
        assert "Secret" not in path.name
        assert b"Secret" not in path.read_bytes()


def test_matches_frame_of_multi_frame_spect_by_detector_position(tmp_path):
    phantom = make_head_phantom()
    detector = pydicom.Dataset()
    detector.ImageOrientationPatient = AXIAL_ORIENTATION
    detector.ImagePositionPatient = [0, 0, 10]
    spect_path = write_dicom(
        tmp_path / "spect",
        np.stack([phantom // 2, phantom]),
        DetectorInformationSequence=[detector],
        SpacingBetweenSlices=-5,
    )
    mri_path = write_dicom(tmp_path / "mri", phantom, origin_mm=(0, 0, 5))
    (load_pair,) = match_slices(mri_path, spect_path, register=False)
    _, bgr = load_pair()
    assert np.array_equal(to_luma(bgr), phantom)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"origin_mm": (0, 0, 50)}, "same position"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "different planes"),
        ({"BurnedInAnnotation": "YES"}, "patient information"),
    ],
)
def test_rejects_distant_non_parallel_or_annotated_slices(tmp_path, options, expected_message):
    first_path = write_dicom(tmp_path / "a", make_head_phantom())
    second_path = write_dicom(tmp_path / "b", make_head_phantom(), **options)
    with pytest.raises(InputError, match=expected_message):
        match_slices(first_path, second_path, register=False)


def test_reports_truncated_file_in_one_line(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", make_head_phantom())
    path.write_bytes(path.read_bytes()[:-999])
    assert "is corrupt" in run_expect_error("fuse", path, path, "--out", tmp_path / "a.png")


def test_registration_inverts_rigid_transform_across_modalities():
    fixed = make_head_phantom()
    expected = np.where(fixed, 280 - fixed.astype(int), 0).astype(np.uint8)
    moving = medical.apply_rigid_transform(expected, np.array([0.06, -0.04, 0.12]))
    transform = medical.estimate_rigid_transform(fixed, moving)
    registered = medical.apply_rigid_transform(moving, transform)
    initial_error = np.abs(moving.astype(int) - expected).mean()
    residual_error = np.abs(registered.astype(int) - expected).mean()
    assert residual_error < 0.2 * initial_error


def test_samples_oblique_series_from_nearest_slice_per_pixel(tmp_path):
    tilt = np.radians(3)
    orientation = [1, 0, 0, 0, np.cos(tilt), np.sin(tilt)]
    for index in range(-10, 11):
        origin_mm = np.array([-250, 0, 2 * index]) - 250 * np.array(orientation[3:])
        # The intensity identifies the slice.
        values = np.full((126, 126, 3), 100 + 5 * index, np.uint8)
        write_dicom(
            tmp_path / f"pet/{index}",
            values,
            spacing_mm=(4, 4),
            origin_mm=origin_mm.round(4),
            photometric="RGB",
            ImageOrientationPatient=np.round(orientation, 6).tolist(),
        )
    mri_path = write_dicom(tmp_path / "mri", make_head_phantom(), origin_mm=(-48, -48, 0))
    (load_pair,) = match_slices(mri_path, tmp_path / "pet", register=False)
    _, bgr = load_pair()
    assert bgr[[5, 48, 90], 48, 0].tolist() == [105, 100, 95]


@pytest.mark.parametrize(
    ("first_tags", "second_tags", "expected_message"),
    [
        ({"PatientID": "Secret1"}, {"PatientID": "Secret2"}, "different patients"),
        ({"FrameOfReferenceUID": "1.2"}, {"FrameOfReferenceUID": "1.3"}, "frames of reference"),
    ],
)
def test_rejects_different_patient_or_frame_of_reference_unless_registered(
    tmp_path, first_tags, second_tags, expected_message
):
    paths = (
        write_dicom(tmp_path / "a", make_head_phantom(), **first_tags),
        write_dicom(tmp_path / "b", make_head_phantom(), **second_tags),
    )
    message = run_expect_error("fuse", *paths, "--out", tmp_path / "a.png")
    assert expected_message in message
    assert "Secret" not in message
    assert len(match_slices(*paths, register=False, registered=True)) == 1


def test_rejects_dynamic_series(tmp_path):
    for name in ("a", "b"):
        write_dicom(tmp_path / "pet" / name, make_head_phantom())
    with pytest.raises(InputError, match="one time point"):
        read_series(tmp_path / "pet")


def test_merges_per_slice_windows_into_one_window(data_directory):
    series = read_series(data_directory / "files/made/dicom/pet")
    max_intensities = [int(dicom_slice.image.max()) for dicom_slice in series.slices]
    assert max_intensities == pytest.approx([25, 25, 255], abs=1)


def test_applies_sigmoid_window_voi_lut_and_pixel_padding(tmp_path):
    ramp = np.tile(np.arange(0, 1024, 32, dtype=np.uint16), (16, 1))

    window_tags = {"WindowCenter": 512, "WindowWidth": 256, "VOILUTFunction": "SIGMOID"}
    sigmoid_path = write_dicom(tmp_path / "sigmoid", ramp, **window_tags)
    assert read_first_slice(sigmoid_path)[0, [12, 16, 20]].tolist() == [30, 128, 225]

    voi_lut = pydicom.Dataset()
    voi_lut.add_new("LUTDescriptor", "US", [1024, 0, 12])
    voi_lut.add_new("LUTData", "US", [4095 - 4 * value for value in range(1024)])
    lut_path = write_dicom(tmp_path / "lut", ramp, VOILUTSequence=[voi_lut])
    assert read_first_slice(lut_path)[0, [0, 16]].tolist() == [255, 127]

    padded = np.where(ramp == 0, 60000, ramp + 1000).astype(np.uint16)
    padded_path = write_dicom(tmp_path / "padded", padded)
    dataset = pydicom.dcmread(padded_path)
    dataset.add_new("PixelPaddingValue", "US", 60000)
    dataset.save_as(padded_path)
    assert read_first_slice(padded_path)[0, [0, 1, 31]].tolist() == [0, 0, 255]


@pytest.mark.parametrize(
    ("transfer_syntax", "encode_pixels"),
    [
        (uid.JPEGLosslessSV1, partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=16)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (
            uid.JPEG2000Lossless,
            partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True),
        ),
        (uid.RLELossless, None),
    ],
    ids=["jpeg", "jpeg-ls", "jpeg-2000", "rle"],
)
def test_decodes_lossless_transfer_syntax(tmp_path, transfer_syntax, encode_pixels):
    stored = make_head_phantom().astype(np.uint16) * 4
    path = write_dicom(tmp_path / "a", stored)
    dataset = pydicom.dcmread(path)
    if encode_pixels:
        dataset.PixelData = pydicom.encaps.encapsulate([encode_pixels(stored)])
        dataset["PixelData"].VR = "OB"
        dataset.file_meta.TransferSyntaxUID = transfer_syntax
    else:
        dataset.compress(transfer_syntax)
    dataset.save_as(path)
    assert compute_max_difference(read_first_slice(path), make_head_phantom()) <= 1
