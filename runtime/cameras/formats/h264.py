"""Detection of lost H.264 frames, which FFmpeg's decoder conceals without reporting an error.

Each slice header has a `frame_num` that counts reference frames (ITU-T H.264, 7.3.2.1 and 7.3.3).
"""

import re
from contextlib import suppress

START_CODE = re.compile(b"\0\0\1")
NAL_SLICE = 1
NAL_IDR_SLICE = 5
NAL_SPS = 7
HIGH_PROFILES = {100, 110, 122, 244, 44, 83, 86, 118, 128, 138, 139, 134, 135}
# Only this many leading bytes of each NAL unit are parsed.
MAX_SLICE_HEADER_BYTES = 16
MAX_SPS_BYTES = 1024


class BitReader:
    """Reads bit fields from a NAL unit payload. Reading past the end raises `ValueError`."""

    def __init__(self, data: bytes) -> None:
        data = data.replace(b"\0\0\3", b"\0\0")  # Remove the emulation prevention bytes.
        self._unread_bits = int.from_bytes(data, "big")
        self._unread_count = 8 * len(data)

    def read_bits(self, count: int) -> int:
        """Read `count` bits as an unsigned integer."""
        self._unread_count -= count
        value = self._unread_bits >> self._unread_count
        self._unread_bits -= value << self._unread_count
        return value

    def read_exp_golomb(self) -> int:
        """Read one unsigned Exp-Golomb code."""
        leading_zero_count = self._unread_count - self._unread_bits.bit_length()
        return self.read_bits(2 * leading_zero_count + 1) - 1


class FrameNumberTracker:
    """Detects gaps in the `frame_num` of one Annex B stream, whose SPS may be in `extradata`."""

    def __init__(self, extradata: bytes) -> None:
        # A bit width of 0 means that this stream's `frame_num` cannot reveal losses.
        self._frame_num_bits = 0
        self._last_reference_frame_num: int | None = None
        self.check_continuity(extradata, 0)

    def check_continuity(self, packet: bytes | memoryview, missing_frame_count: int) -> bool:
        """Return False if reference frames that `packet` depends on were lost.

        `missing_frame_count` is the number of lost frames that the packet's timestamp suggests.
        A packet that cannot be parsed counts as continuous.
        """
        with suppress(ValueError):
            for start_code in START_CODE.finditer(packet):
                nal_unit = packet[start_code.end() :]
                nal_type = nal_unit[0] & 0x1F if len(nal_unit) else 0
                if nal_type == NAL_SPS:
                    reader = BitReader(bytes(nal_unit[1:MAX_SPS_BYTES]))
                    self._frame_num_bits = _parse_frame_num_bits(reader)
                elif nal_type in (NAL_SLICE, NAL_IDR_SLICE):
                    if not self._frame_num_bits:
                        return True
                    return self._check_slice(nal_unit, missing_frame_count)
        return True

    def _check_slice(self, nal_unit: bytes | memoryview, missing_frame_count: int) -> bool:
        reader = BitReader(bytes(nal_unit[1:MAX_SLICE_HEADER_BYTES]))
        for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
            reader.read_exp_golomb()
        frame_num = reader.read_bits(self._frame_num_bits)
        previous_frame_num = self._last_reference_frame_num
        modulus = 1 << self._frame_num_bits
        if nal_unit[0] & 0x60:  # nal_ref_idc
            self._last_reference_frame_num = frame_num
        if nal_unit[0] & 0x1F == NAL_IDR_SLICE or previous_frame_num is None:
            return True
        # `frame_num` wraps, and a lost keyframe resets it, so after a gap it can be consecutive by
        # coincidence.
        is_ambiguous = missing_frame_count >= modulus or 0 < frame_num <= missing_frame_count
        return (frame_num - previous_frame_num) % modulus <= 1 and not is_ambiguous


def _parse_frame_num_bits(reader: BitReader) -> int:
    """Return the bit width of `frame_num` from an SPS, or 0 if it cannot be used to find losses."""
    profile_idc = reader.read_bits(24) >> 16
    reader.read_exp_golomb()  # seq_parameter_set_id
    if profile_idc in HIGH_PROFILES:
        is_444 = reader.read_exp_golomb() == 3
        # With separate color planes, slice headers have an extra field before `frame_num`.
        if is_444 and reader.read_bits(1):
            return 0
        for _ in ("bit_depth_luma_minus8", "bit_depth_chroma_minus8"):
            reader.read_exp_golomb()
        if reader.read_bits(2) & 1:  # seq_scaling_matrix_present_flag
            for index in range(12 if is_444 else 8):
                if reader.read_bits(1):
                    _skip_scaling_list(reader, 16 if index < 6 else 64)
    frame_num_bits = reader.read_exp_golomb() + 4
    pic_order_cnt_type = reader.read_exp_golomb()
    if pic_order_cnt_type == 0:
        reader.read_exp_golomb()  # log2_max_pic_order_cnt_lsb_minus4
    elif pic_order_cnt_type == 1:
        reader.read_bits(1)  # delta_pic_order_always_zero_flag
        for _ in ("offset_for_non_ref_pic", "offset_for_top_to_bottom_field"):
            reader.read_exp_golomb()
        for _ in range(reader.read_exp_golomb()):
            reader.read_exp_golomb()  # offset_for_ref_frame
    reader.read_exp_golomb()  # max_num_ref_frames
    are_gaps_allowed = reader.read_bits(1)
    return 0 if are_gaps_allowed or frame_num_bits > 16 else frame_num_bits


def _skip_scaling_list(reader: BitReader, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = reader.read_exp_golomb()
        delta_scale = (code + 1) // 2 if code % 2 else -(code // 2)
        scale = (scale + delta_scale) % 256
        if not scale:
            return
