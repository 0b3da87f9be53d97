"""Deciding from image content whether frames that arrive late are old.

Timestamps cannot distinguish a transport delay from a camera clock that paused or runs slow. Both
classifiers return None when the images are consistent with both causes, or with neither.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from duskfuse.runtime.cameras.health.motion import (
    SAMPLE_INTERVAL_SECONDS,
    CellMapping,
    MotionSample,
    dilate_cell_mask,
)
from duskfuse.runtime.core.image_ops import Array

# Motion comparison can detect delays in this range.
MIN_DETECTABLE_DELAY_SECONDS = 1.0
MAX_DETECTABLE_DELAY_SECONDS = 10.0
# After the delay changes by more than this, earlier motion samples describe a different delay.
DELAY_TOLERANCE_SECONDS = 0.5
# A decision uses this many samples that contain motion.
MIN_MOTION_SAMPLES = 8
MAX_MOTION_SAMPLES = 16
# The accepted hypothesis must exceed this sum of the samples' IoUs, each of which is 0 to 1.
MIN_TOTAL_IOU = 4.8
# Both are in gray levels. The first applies per cell, and the second to the summed excess over it.
CODEC_NOISE_THRESHOLD = 4
TOTAL_CHANGE_THRESHOLD = 20


def is_continuous_after_gap(before: Sequence[Array], after: Array) -> bool | None:
    """Return whether the scene continues smoothly across a gap in arrivals, or None if unclear.

    A delayed camera resumes with its next frame, whereas the scene jumps if the camera paused.

    Args:
        before: The cell means of the frames that precede the gap, oldest first.
        after: The cell means of the first frame after the gap.
    """

    def measure_change(first: Array, second: Array) -> float:
        return float(np.maximum(np.abs(first - second) - CODEC_NOISE_THRESHOLD, 0).sum())

    if len(before) < 4:
        return None
    max_frame_change = max(measure_change(first, second) for first, second in pairwise(before))
    gap_change = measure_change(before[-1], after)
    history_change = measure_change(before[0], before[-1])
    if gap_change > 2 * max_frame_change + TOTAL_CHANGE_THRESHOLD:
        return False
    return True if history_change > 2 * gap_change + TOTAL_CHANGE_THRESHOLD else None


def is_delayed_relative_to_peer(
    samples: Sequence[MotionSample], peer_samples: list[MotionSample], cell_mapping: CellMapping
) -> bool | None:
    """Compare a camera's motion with the peer camera's, with and without a delay.

    Args:
        samples: The camera's motion samples, oldest first. There must be at least one.
        peer_samples: The peer camera's motion samples.
        cell_mapping: Maps the peer camera's cells to this camera's.

    Returns:
        True if `samples` match the peer's motion `delay_uncertainty` seconds before their arrival,
        False if they match its motion at their arrival, and None if the result is inconclusive.
    """
    current_uncertainty = samples[-1].delay_uncertainty
    # Samples from a longer delay that has since ended are no evidence about the current delay.
    max_uncertainty = min(
        current_uncertainty + DELAY_TOLERANCE_SECONDS, MAX_DETECTABLE_DELAY_SECONDS
    )
    candidates = [
        sample
        for sample in samples
        if MIN_DETECTABLE_DELAY_SECONDS < sample.delay_uncertainty < max_uncertainty
        and sample.motion_mask.any()
    ]
    candidates = candidates[-MAX_MOTION_SAMPLES:]
    if len(candidates) < MIN_MOTION_SAMPLES or not peer_samples:
        return None

    def compute_iou(sample: MotionSample, peer_time: float) -> float:
        """Return the IoU with the peer's motion at `peer_time`, or NaN if no sample is near."""
        nearest = min(peer_samples, key=lambda peer_sample: abs(peer_sample.time - peer_time))
        if abs(nearest.time - peer_time) > 2 * SAMPLE_INTERVAL_SECONDS:
            return math.nan
        mask = dilate_cell_mask(sample.motion_mask)
        peer_mask = dilate_cell_mask(cell_mapping(nearest.motion_mask))
        return float(np.sum(mask & peer_mask) / np.sum(mask | peer_mask))

    def compute_delayed_iou(sample: MotionSample) -> float:
        """Return the higher IoU of two delays: with and without the camera's `clock_offset`."""
        delays = sample.delay_uncertainty, sample.arrival_time - sample.time
        return max(
            compute_iou(sample, sample.arrival_time - delay)
            for delay in delays
            if delay > MIN_DETECTABLE_DELAY_SECONDS
        )

    ious = np.array(
        [
            (compute_iou(sample, sample.arrival_time), compute_delayed_iou(sample))
            for sample in candidates
        ]
    )
    ious = ious[~np.isnan(ious).any(axis=1)]
    if len(ious) < MIN_MOTION_SAMPLES:
        return None
    on_time_ious, delayed_ious = ious.T
    if _is_significantly_higher(delayed_ious, on_time_ious):
        return True
    # Samples that were on time before a step in latency are no evidence about that step.
    uncertainties = [sample.delay_uncertainty for sample in candidates] + [current_uncertainty]
    has_latency_step = np.diff(uncertainties).max() > DELAY_TOLERANCE_SECONDS
    if _is_significantly_higher(on_time_ious, delayed_ious) and not has_latency_step:
        return False
    return None


def _is_significantly_higher(ious: Array, baseline_ious: Array) -> bool:
    has_higher_total = ious.sum() > max(MIN_TOTAL_IOU, 1.3 * baseline_ious.sum())
    return bool(has_higher_total and np.mean(ious > baseline_ious) >= 0.75)
