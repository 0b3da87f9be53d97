"""Parser for FLIR's FFF format, used by radiometric JPEGs and by .seq, .csq and .fff files.

The offsets are those that ExifTool documents. The radiometry follows Minkina and Dudzik,
"Infrared Thermography: Errors and Uncertainties" (2009).
"""

import io
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import PIL.Image

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import ZERO_CELSIUS_IN_KELVIN
from duskfuse.runtime.core.geometry import Matrix, make_scale_matrix, make_translation_matrix
from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.core.image_ops import Array, Image, Size, check_image_size
from duskfuse.runtime.core.lazy_image import RadiometricCalibration

MAGIC = b"FFF\0"
PNG_MAGIC = b"\x89PNG"
JPEG_MAGIC = b"\xff\xd8"

RAW_DATA_RECORD = 0x01
PHOTO_RECORD = 0x0E
CAMERA_INFO_RECORD = 0x20
# The picture-in-picture record positions the thermal image on the photo.
PIP_RECORD = 0x2A

HEADER_BYTES = 64
ENTRY_BYTES = 32
IMAGE_HEADER_BYTES = 32
MAX_RECORD_COUNT = 256
MAX_FRAME_BYTES = 1 << 28


@dataclass(frozen=True)
class FlirFrame:
    """One FFF frame. Methods and properties raise `InputError` if their record is corrupt.

    Attributes:
        data: The bytes or the memory-mapped file that contains the frame.
        records: The byte range of each record in `data`, by record type.
        end_offset: The offset in `data` of the first byte after the frame.
        name: The file's name in error messages.
    """

    data: Any
    records: dict[int, slice]
    end_offset: int
    name: object

    @classmethod
    def from_buffer(cls, data: Any, start_offset: int, name: object) -> "FlirFrame":
        """Parse the header and the record index of the frame at `start_offset` in `data`."""
        header = data[start_offset : start_offset + HEADER_BYTES]
        if len(header) < HEADER_BYTES or not header.startswith(MAGIC):
            raise _make_corrupt_error(name, f"no FFF header at offset {start_offset}")
        # The 32-bit version is about 100, so its first byte is 0 only in big-endian order.
        byte_order = ">" if header[20] == 0 else "<"
        index_offset, record_count = struct.unpack_from(f"{byte_order}II", header, 24)
        index_bytes = record_count * ENTRY_BYTES
        end_offset = start_offset + max(HEADER_BYTES, index_offset + index_bytes)
        if record_count > MAX_RECORD_COUNT or end_offset > len(data):
            raise _make_corrupt_error(name, f"the index of {record_count} records is out of range")

        records = {}
        index_start = start_offset + index_offset
        for entry_offset in range(index_start, index_start + index_bytes, ENTRY_BYTES):
            entry = data[entry_offset : entry_offset + 20]
            record_type, record_offset, length = struct.unpack(f"{byte_order}H10xII", entry)
            if record_type:
                record_start = start_offset + record_offset
                records[record_type] = slice(record_start, record_start + length)
                end_offset = max(end_offset, records[record_type].stop)
        max_end_offset = min(len(data), start_offset + MAX_FRAME_BYTES)
        if end_offset > max_end_offset:
            raise _make_corrupt_error(
                name, f"a frame ends at offset {end_offset}; the limit is {max_end_offset}"
            )
        return cls(data, records, end_offset, name)

    def decode_counts(self) -> Image:
        """Return the sensor's raw counts as a uint16 image."""
        byte_order, (width, height), payload = self._read_image_record(RAW_DATA_RECORD)
        if payload.startswith(PNG_MAGIC):
            counts = read_image(io.BytesIO(payload), self.name)
            # PNG is big-endian, but most cameras store little-endian counts in it. The correct
            # byte order gives the smoother image.
            counts = min(counts, counts.byteswap(), key=_compute_vertical_variation)
        elif payload.startswith(JPEG_MAGIC) and len(payload) < 2 * width * height:
            counts = _decode_jpeg_ls(payload, (height, width), self.name)
        elif len(payload) >= 2 * width * height:
            counts = np.frombuffer(payload, f"{byte_order}u2", width * height)
            counts = counts.reshape(height, width)
        else:
            raise _make_corrupt_error(
                self.name, f"{len(payload)} bytes are too few for {width}x{height} counts"
            )
        if counts.shape != (height, width):
            raise _make_corrupt_error(
                self.name, f"the counts have shape {counts.shape}; expected {(height, width)}"
            )
        return counts.astype(np.uint16)

    def decode_photo(self) -> Image:
        """Return the embedded visible photo."""
        *_, payload = self._read_image_record(PHOTO_RECORD)
        image = read_image(io.BytesIO(payload), self.name)
        if payload.startswith(PNG_MAGIC) and image.ndim == 3:
            # The PNG's R, G and B channels hold Y, Cb and Cr.
            return cv2.cvtColor(np.ascontiguousarray(image[..., [2, 0, 1]]), cv2.COLOR_YCrCb2BGR)
        return image

    def get_photo_from_thermal(self, photo_size: Size) -> Matrix | None:
        """Return the camera's own transform from thermal pixels to a photo of `photo_size`.

        Return None if the picture-in-picture record is missing or its scale is implausible.
        """
        if PIP_RECORD not in self.records:
            return None
        width_ratio, offset_x, offset_y = self._unpack_fields(PIP_RECORD, "<", "fhh", 0)
        if not 0.2 < width_ratio < 20:
            return None
        thermal_size = self._read_image_record(RAW_DATA_RECORD)[1]
        roi_size = np.multiply(thermal_size, photo_size[0] / width_ratio / thermal_size[0])
        roi_origin = (photo_size - roi_size) / 2 + (offset_x, offset_y)
        translation = make_translation_matrix(*roi_origin)
        return translation @ make_scale_matrix(tuple(roi_size), thermal_size)

    @property
    def timestamp_ns(self) -> int:
        """The capture time, in nanoseconds since the Unix epoch."""
        byte_order = self._detect_byte_order(CAMERA_INFO_RECORD)
        seconds, milliseconds = self._unpack_fields(CAMERA_INFO_RECORD, byte_order, "II", 0x384)
        return seconds * 10**9 + (milliseconds & 0xFFFF) * 10**6

    @cached_property
    def radiometric_calibration(self) -> RadiometricCalibration:
        """The function that converts this frame's raw counts to degrees Celsius."""
        byte_order = self._detect_byte_order(CAMERA_INFO_RECORD)

        def unpack_camera_info(struct_format: str, offset: int) -> tuple[Any, ...]:
            return self._unpack_fields(CAMERA_INFO_RECORD, byte_order, struct_format, offset)

        (
            emissivity,
            distance_m,
            reflected_kelvin,
            air_kelvin,
            window_kelvin,
            window_transmission,
            _,
            humidity,
        ) = unpack_camera_info("8f", 0x20)
        planck_r1, planck_b, planck_f = unpack_camera_info("3f", 0x58)
        alpha1, alpha2, beta1, beta2, term_weight = unpack_camera_info("5f", 0x70)
        planck_o, planck_r2 = unpack_camera_info("if", 0x308)

        def compute_blackbody_signal(kelvin: float) -> Any:
            exponential = np.exp(np.divide(planck_b, kelvin))
            return planck_r1 / (planck_r2 * (exponential - planck_f)) - planck_o

        # Counts outside the physical range have no temperature, and must not cause warnings.
        @np.errstate(all="ignore")
        def to_celsius(counts: Image) -> Array:
            air_celsius = air_kelvin - ZERO_CELSIUS_IN_KELVIN
            saturation = np.exp(np.polyval([6.8455e-7, -2.7816e-4, 0.06939, 1.5587], air_celsius))
            # Cameras store the relative humidity as a fraction or as a percentage.
            sqrt_vapor = np.sqrt(humidity / (100 if humidity > 2 else 1) * saturation)
            sqrt_path = np.sqrt(distance_m / 2)
            term1 = np.exp(-sqrt_path * (alpha1 + beta1 * sqrt_vapor))
            term2 = np.exp(-sqrt_path * (alpha2 + beta2 * sqrt_vapor))
            half_path_transmission = term_weight * term1 + (1 - term_weight) * term2
            # Remove each layer's own radiation and attenuation, from the sensor to the surface.
            layers = (
                (half_path_transmission, air_kelvin),
                (window_transmission, window_kelvin),
                (half_path_transmission, air_kelvin),
                (emissivity, reflected_kelvin),
            )
            signal = np.asarray(counts, np.float64)
            for fraction, kelvin in layers:
                signal = (signal - (1 - fraction) * compute_blackbody_signal(kelvin)) / fraction
            exponent = np.log(planck_r1 / (planck_r2 * (signal + planck_o)) + planck_f)
            return (planck_b / exponent - ZERO_CELSIUS_IN_KELVIN).astype(np.float32)

        return to_celsius

    def _detect_byte_order(self, record_type: int) -> str:
        """Detect a record's own byte order from its first uint16, which is always small."""
        return ">" if self._unpack_fields(record_type, "<", "H", 0)[0] > 255 else "<"

    def _unpack_fields(
        self, record_type: int, byte_order: str, struct_format: str, offset: int
    ) -> tuple[Any, ...]:
        record = self.records.get(record_type, slice(0, 0))
        start = record.start + offset
        stop = start + struct.calcsize(byte_order + struct_format)
        if stop > record.stop:
            raise _make_corrupt_error(self.name, f"record {record_type:#x} is missing or too short")
        return struct.unpack(byte_order + struct_format, self.data[start:stop])

    def _read_image_record(self, record_type: int) -> tuple[str, Size, bytes]:
        """Return the record's byte order, image size and encoded pixels."""
        byte_order = self._detect_byte_order(record_type)
        size = self._unpack_fields(record_type, byte_order, "HH", 2)
        check_image_size(size, self.name)
        return byte_order, size, self.data[self.records[record_type]][IMAGE_HEADER_BYTES:]


def extract_frame_from_jpeg(file: PIL.Image.Image, name: object) -> FlirFrame | None:
    """Return the FFF frame in the APP segments of `file`, or None if there are no raw counts.

    Raises:
        InputError: The frame is corrupt. The message refers to the file as `name`.
    """
    segments = [body for _, body in getattr(file, "applist", ()) if body.startswith(b"FLIR\0")]
    # Each segment has an 8-byte header with its sequence number at offset 6.
    data = b"".join(body[8:] for body in sorted(segments, key=lambda body: body[6:7]))
    frame = FlirFrame.from_buffer(data, 0, name) if data else None
    return frame if frame and RAW_DATA_RECORD in frame.records else None


def _decode_jpeg_ls(payload: bytes, shape: tuple[int, int], name: object) -> Image:
    import imagecodecs  # The import is slow.

    try:
        # Passing `out` prevents the JPEG-LS header from requesting a larger allocation.
        return imagecodecs.jpegls_decode(payload, out=np.empty(shape, np.uint16))
    except (RuntimeError, ValueError):
        raise _make_corrupt_error(name, f"the counts are not JPEG-LS of shape {shape}") from None


def _compute_vertical_variation(counts: Image) -> float:
    return cv2.norm(counts[1:], counts[:-1], cv2.NORM_L1)


def _make_corrupt_error(name: object, reason: str) -> InputError:
    return InputError(f"{name} has corrupt or truncated FLIR data ({reason}). Copy the file again.")
