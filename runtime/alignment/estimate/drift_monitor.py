"""Detection of extrinsic drift: a periodic consistency check, and a search when it fails."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from duskfuse.runtime.alignment.estimate.edge_alignment import align_from_edges, is_consistent_with
from duskfuse.runtime.alignment.estimate.edges import (
    compute_edge_density,
    compute_orientation_field,
    to_working_image,
)
from duskfuse.runtime.alignment.geometry import alignments_differ
from duskfuse.runtime.cameras.rig import Alignment
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_ops import Array, Image

# A search uses this many consecutive samples.
SEARCH_SAMPLE_COUNT = 3
# A changed view is reported after this many consecutive checks.
MIN_VIEW_CHANGE_CHECKS = 8
# Delays after a failed search, for a scene that has since changed and for one that has not.
RETRY_SECONDS = 14
UNCHANGED_RETRY_SECONDS = 300
# Thresholds on the cosine similarity of one camera's descriptors at two times.
SAME_SCENE_SIMILARITY = 0.6
DIFFERENT_SCENE_SIMILARITY = 0.15
DESCRIPTOR_DIMENSION_PX = 128
MIN_EDGE_DENSITY = 0.04

AlignmentSample = tuple[Image, Image]  # thermal and visible, from `to_working_image`
DescriptorPair = tuple[Array, Array]


class AlignmentResult(NamedTuple):
    """The outcome for cameras that have become misaligned or were never aligned.

    Attributes:
        alignment: The new alignment, or None if none was found.
        failure_reason: The error message of a failed search.
    """

    alignment: Alignment | None
    failure_reason: str = ""


class AlignmentMonitor:
    """Checks an alignment against a sequence of samples, and searches for a replacement.

    Darkness, fog and pedestrians only make a check inconclusive. Misalignment is reported on
    positive evidence: two searches agree on a different alignment, or one camera's whole view
    changes while the other camera's view does not.

    Args:
        max_unconfirmed_checks: The number of failed checks to ignore before the first passes.
    """

    def __init__(self, max_unconfirmed_checks: float = 0) -> None:
        self._remaining_unconfirmed_checks = max_unconfirmed_checks
        self._search_samples: deque[AlignmentSample] = deque(maxlen=SEARCH_SAMPLE_COUNT)
        self._candidate: Alignment | None = None  # awaits confirmation by a second search
        self._aligned_descriptors: DescriptorPair | None = None  # from the last passed check
        self._previous_descriptors: DescriptorPair | None = None
        self._view_change_count = 0
        self._last_failure: tuple[float, DescriptorPair] | None = None  # timestamp and descriptors

    def check_alignment(
        self, sample: AlignmentSample, timestamp: float, alignment: Alignment
    ) -> AlignmentResult | bool:
        """Check `alignment` against `sample`, which was captured at `timestamp` seconds.

        Returns:
            True if the cameras are aligned, False if the evidence is inconclusive, or an
            `AlignmentResult` if they are misaligned.
        """
        descriptors = _compute_descriptors(sample)
        previous_descriptors = self._previous_descriptors
        self._previous_descriptors = descriptors
        if min(map(compute_edge_density, sample)) < MIN_EDGE_DENSITY:
            self._clear_evidence()
            return False
        if is_consistent_with([sample], alignment):
            self._confirm_alignment(descriptors)
            return True
        self._remaining_unconfirmed_checks -= 1
        if self._remaining_unconfirmed_checks >= 0:
            return False
        if self._has_view_changed(descriptors, previous_descriptors):
            self._view_change_count += 1
        else:
            self._view_change_count = 0
        result = self.search_alignment(sample, timestamp, alignment)
        estimate = result.alignment if result else None
        if estimate and not alignments_differ(estimate, alignment):
            self._confirm_alignment(descriptors)
            return True
        if estimate:
            previous_candidate = self._candidate
            self._candidate = estimate
            if previous_candidate and not alignments_differ(estimate, previous_candidate):
                return AlignmentResult(estimate)
        if self._view_change_count >= MIN_VIEW_CHANGE_CHECKS and not self._candidate:
            return AlignmentResult(None)
        return False

    def search_alignment(
        self, sample: AlignmentSample, timestamp: float, initial_alignment: Alignment
    ) -> AlignmentResult | None:
        """Buffer `sample` and, if a search is due, run `align_from_edges` from `initial_alignment`.

        Returns:
            The search's result, or None if there are fewer than `SEARCH_SAMPLE_COUNT` samples or
            `timestamp` is within the retry delay of a failed search.
        """
        self._search_samples.append(sample)
        if len(self._search_samples) < SEARCH_SAMPLE_COUNT:
            return None
        descriptors = _compute_descriptors(sample)
        if timestamp < self._get_next_search_time(descriptors):
            return None
        samples = list(self._search_samples)
        self._last_failure = None
        self._search_samples.clear()
        try:
            return AlignmentResult(align_from_edges(samples, initial_alignment))
        except InputError as error:
            self._last_failure = timestamp, descriptors
            self._candidate = None
            return AlignmentResult(None, str(error))

    def _get_next_search_time(self, descriptors: DescriptorPair) -> float:
        if not self._last_failure:
            return -math.inf
        failure_time, failure_descriptors = self._last_failure
        is_similar = _compute_similarities(descriptors, failure_descriptors) > SAME_SCENE_SIMILARITY
        # Sensor noise is uncorrelated between samples, but does not justify an earlier retry.
        is_noise_only = [np.mean(descriptor**2) < 1e-3 for descriptor in descriptors]
        is_unchanged = all(is_similar | is_noise_only)
        return failure_time + (UNCHANGED_RETRY_SECONDS if is_unchanged else RETRY_SECONDS)

    def _clear_evidence(self) -> None:
        self._search_samples.clear()
        self._view_change_count = 0
        self._candidate = None
        self._last_failure = None

    def _confirm_alignment(self, descriptors: DescriptorPair) -> None:
        self._clear_evidence()
        self._aligned_descriptors = descriptors
        self._remaining_unconfirmed_checks = 0

    def _has_view_changed(
        self, descriptors: DescriptorPair, previous_descriptors: DescriptorPair | None
    ) -> bool:
        """Return whether both views are stable and only one differs from the last passed check."""
        if not (self._aligned_descriptors and previous_descriptors):
            return False
        aligned_similarities = _compute_similarities(descriptors, self._aligned_descriptors)
        previous_similarities = _compute_similarities(descriptors, previous_descriptors)
        return bool(
            previous_similarities.min() > SAME_SCENE_SIMILARITY
            and aligned_similarities.max() > SAME_SCENE_SIMILARITY
            and aligned_similarities.min() < DIFFERENT_SCENE_SIMILARITY
        )


def _compute_descriptors(sample: AlignmentSample) -> DescriptorPair:
    thermal, visible = (
        compute_orientation_field(to_working_image(image, DESCRIPTOR_DIMENSION_PX))
        for image in sample
    )
    return thermal, visible


def _compute_similarities(current: DescriptorPair, reference: DescriptorPair) -> Array:
    """Return the cosine similarity of `current` and `reference` for each camera."""
    similarities = [
        np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-6)
        for first, second in zip(current, reference, strict=True)
    ]
    return np.array(similarities)
