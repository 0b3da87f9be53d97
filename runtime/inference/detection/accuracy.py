"""The accuracy check of a detector: a comparison of decoded boxes that ignores their order."""

import numpy as np

from duskfuse.runtime.core.image_ops import Array
from duskfuse.runtime.inference.detection.decode import Candidates

# The best candidates are compared whatever their scores, so that an empty scene is also a test.
# FP16 rounding changes a few of a DETR's queries completely, so only a fraction must match.
TOP_CANDIDATE_COUNT = 20
MIN_MATCHED_FRACTION = 0.7
# A match's center and size may differ by this fraction of the box's size, plus one pixel.
BOX_TOLERANCE = 0.1
# Scores are compared as logits, which is relative near 0 and allows about 0.1 near 0.5.
LOGIT_TOLERANCE = 0.4
COMPARED_SCORE_RANGE = 1e-4, 0.99
# No confident object may appear or disappear, but a neighboring query may report it instead.
CONFIDENT_SCORE = 0.5
MAX_CONFIDENT_COUNT = 300
MIN_NEIGHBOR_SCORE = 0.2
NEIGHBOR_BOX_TOLERANCE = 0.3


def compare_candidates(actual: Candidates, expected: Candidates) -> str | None:
    """Describe how `actual` differs from `expected`, or return None if within tolerance."""
    if _count_non_finite(actual) > _count_non_finite(expected):
        return "its output is not finite"
    if mismatch := _describe_unmatched(expected, actual):
        return f"missing: {mismatch}"
    if mismatch := _describe_unmatched(actual, expected):
        return f"spurious: {mismatch}"
    return None


def _describe_unmatched(candidates: Candidates, others: Candidates) -> str | None:
    """Describe the `candidates` that `others` lacks, or return None if they are tolerable."""
    best_scores = candidates.scores.max(axis=1)
    rows = np.argsort(-best_scores, kind="stable")
    for row in rows[best_scores[rows] >= CONFIDENT_SCORE][:MAX_CONFIDENT_COUNT]:
        scores = _find_nearby_scores(candidates, row, others, NEIGHBOR_BOX_TOLERANCE)
        if scores.max(initial=0) < MIN_NEIGHBOR_SCORE:
            return f"an object with a score of {best_scores[row]:.2f}"
    top_rows = rows[:TOP_CANDIDATE_COUNT]
    matched_count = 0
    for row in top_rows:
        logits = _compute_logits(_find_nearby_scores(candidates, row, others, BOX_TOLERANCE))
        matched_count += any(np.abs(logits - _compute_logits(best_scores[row])) <= LOGIT_TOLERANCE)
    if matched_count < MIN_MATCHED_FRACTION * len(top_rows):
        return f"{len(top_rows) - matched_count} of the {len(top_rows)} best boxes"
    return None


def _find_nearby_scores(
    candidates: Candidates, row: int, others: Candidates, box_tolerance: float
) -> Array:
    """Return the scores in `others` for the best class and the box at `row` of `candidates`."""
    box, class_id = candidates.boxes[row], candidates.scores[row].argmax()
    tolerances_px = box_tolerance * np.abs(np.tile(box[2:], 2)) + 1
    is_nearby = (np.abs(others.boxes - box) <= tolerances_px).all(axis=1)
    # The slice is empty if `others` is a list of top scores without that class.
    return others.scores[is_nearby, class_id : class_id + 1].ravel()


def _compute_logits(scores: Array) -> Array:
    clipped_scores = np.clip(scores, *COMPARED_SCORE_RANGE)
    return np.log(clipped_scores / (1 - clipped_scores))


def _count_non_finite(candidates: Candidates) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(values))) for values in candidates)
