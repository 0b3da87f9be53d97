"""Prometheus metrics, derived from the status of each rig."""

from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from duskfuse.runtime.core.frames import State
from duskfuse.runtime.service.job import RigJob

METRIC_DESCRIPTIONS = {
    "fusing": "1 while both cameras are being fused.",
    "overloaded": "1 while frames are dropped because processing is too slow.",
    "knocked": "1 after a camera has moved, even if the cameras were realigned.",
    "gpu_fault": "1 while fusion runs on the CPU because the GPU is unusable.",
    "frames_total": "Output frames.",
    "fused_frames_total": "Output frames that were fused from both cameras.",
    "latency_seconds": "Recent mean latency from frame arrival to the sink.",
    "skew_seconds": "Recent mean time offset between the cameras' frames.",
    "camera_state": "1 for the camera's current state, and 0 for all other states.",
    "camera_dropped_frames_total": "Camera frames that were not used in any pair.",
    "camera_reconnects_total": "Reconnect attempts.",
    "sink_up": "1 while the sink accepts frames.",
    "sink_dropped_frames_total": "Frames dropped because the sink was too slow or down.",
    "detector_up": "1 while the detector returns results in time.",
    "detector_fps": "Recent results of the detector per second.",
    "detector_age_seconds": "Age of the newest frame for which the detector has a result.",
    "zone_watching": "1 while the zone is watching, and 0 while it is blind.",
    "zone_alarms": "Active alarms of the zone.",
    "callback_up": "1 while on_frame returns within its timeout.",
    "callback_errors_total": "Exceptions raised by on_frame.",
    "callback_missed_frames_total": "Frames that were output without the result of on_frame.",
}


class JobMetricsCollector(Collector):
    """Reads the status of `jobs` at each scrape. Every sample has a `rig` label."""

    def __init__(self, jobs: Iterable[RigJob]) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for job in self._jobs:
            for name, value, sample_labels in _iter_samples(job.get_status()):
                labels = {"rig": job.name} | sample_labels
                if name not in families:
                    is_counter = name.endswith("_total")
                    family_class = CounterMetricFamily if is_counter else GaugeMetricFamily
                    families[name] = family_class(
                        f"duskfuse_{name}", METRIC_DESCRIPTIONS[name], labels=list(labels)
                    )
                families[name].add_metric(list(labels.values()), value)
        return iter(families.values())


def _iter_samples(status: dict[str, Any]) -> Iterator[tuple[str, float, dict[str, str]]]:
    """Yield the metric name, value and labels of each sample in one rig's `status`."""
    yield "fusing", status["fusing"], {}
    yield "overloaded", status["overloaded"], {}
    yield "knocked", status.get("alignment", {}).get("state") in ("knocked", "realigned"), {}
    yield "gpu_fault", bool(status.get("gpu_fault")), {}
    yield "frames_total", status["frames_out"], {}
    yield "fused_frames_total", status["frames_fused"], {}
    yield "latency_seconds", status["recent"]["latency_ms"] / 1000, {}
    yield "skew_seconds", status["recent"]["skew_ms"] / 1000, {}
    for camera_key, camera in status["cameras"].items():
        labels = {"camera": camera_key, "name": camera["name"]}
        for state in State:
            yield "camera_state", camera["state"] == state, labels | {"state": state.value}
        yield "camera_dropped_frames_total", camera["dropped"], labels
        yield "camera_reconnects_total", camera["reconnects"], labels
    for sink_name, sink in status["sinks"].items():
        yield "sink_up", sink["up"], {"sink": sink_name}
        yield "sink_dropped_frames_total", sink["dropped"], {"sink": sink_name}
    if detector := status.get("detector"):
        yield "detector_up", detector["up"], {}
        yield "detector_fps", detector["fps"], {}
        if detector["age_seconds"] is not None:
            yield "detector_age_seconds", detector["age_seconds"], {}
    for zone_name, zone in status["zones"].items():
        yield "zone_watching", zone["state"] == "watching", {"zone": zone_name}
        yield "zone_alarms", len(zone["alarms"]), {"zone": zone_name}
    if callback := status["callback"]:
        yield "callback_up", callback["up"], {}
        yield "callback_errors_total", callback["errors"], {}
        yield "callback_missed_frames_total", callback["missed"], {}
