"""The HTTP server. It runs in its own thread, so that clients cannot block a stream."""

import asyncio
import ipaddress
import logging
import os
import re
import socket
import threading
from collections.abc import Collection
from typing import Any

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)

from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.service.job import RigJob
from duskfuse.runtime.service.web.auth import TOKEN_ENV_VAR, make_auth_middleware
from duskfuse.runtime.service.web.metrics import JobMetricsCollector
from duskfuse.runtime.service.web.routes import WebRoutes
from duskfuse.runtime.service.web.web_sink import WebSink

log = logging.getLogger(__name__)

DEFAULT_PORT = 8780
MIN_TOKEN_LENGTH = 12


class WebServer:
    """Serves /healthz and /metrics for all `jobs`, and the web UI for the jobs that have a sink.

    The constructor binds the socket, and `start` begins to serve requests.

    Args:
        address: `[HOST:]PORT`. The default host is 127.0.0.1, and the default port `DEFAULT_PORT`.
        jobs: The jobs to monitor. The collection is read again for each request.

    Raises:
        InputError: `address` is malformed or cannot be bound, or its host is not loopback and the
            token in `TOKEN_ENV_VAR` has fewer than `MIN_TOKEN_LENGTH` characters.
    """

    def __init__(self, address: str, jobs: Collection[RigJob]) -> None:
        match = re.fullmatch(r"(?:\[?(.+?)\]?:)?(\d{1,5})?", address)
        if not match:
            # The message omits `address`, which may be a URL with a password.
            raise InputError(
                "The web address must be PORT or HOST:PORT, for example web:0.0.0.0:8780."
            )
        self._host = match[1] or "127.0.0.1"
        port = int(match[2] or DEFAULT_PORT)
        self._token = os.getenv(TOKEN_ENV_VAR, "").strip() or None
        try:
            address_infos = socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
            family, _, _, _, socket_address = address_infos[0]
            is_loopback = ipaddress.ip_address(socket_address[0]).is_loopback
            if not is_loopback and len(self._token or "") < MIN_TOKEN_LENGTH:
                raise InputError(
                    f"{self._host} is not a loopback address, so it requires authentication. Set "
                    f"{TOKEN_ENV_VAR} to a secret of {MIN_TOKEN_LENGTH} or more characters."
                )
            self._socket = socket.create_server((str(socket_address[0]), port), family=family)
        except (OSError, OverflowError) as error:
            reason = summarize_error(error).partition(" (")[0]
            raise InputError(
                f"Cannot listen on {self._host}:{port}: {reason}. "
                "Choose another address with --out web:[HOST:]PORT."
            ) from None
        self._jobs = jobs
        self._loop = asyncio.new_event_loop()
        self._sinks: dict[str, WebSink] = {}
        self._registry = CollectorRegistry()
        self._registry.register(JobMetricsCollector(jobs))
        ProcessCollector(registry=self._registry)
        self._thread = threading.Thread(target=self._loop.run_forever, name="web", daemon=True)

    def get_or_create_sink(self, job: RigJob) -> WebSink:
        """Return the sink that shows `job` in the web UI. Create the first sink before `start`."""
        return self._sinks.setdefault(job.name, WebSink(job, self._loop))

    def start(self) -> None:
        """Start the server thread, and log the server's URL."""
        port = self._socket.getsockname()[1]
        auth_middleware = make_auth_middleware(self._host, port, self._token)
        app = web.Application(middlewares=[auth_middleware], client_max_size=65536)
        app.add_routes(
            [web.get("/healthz", self._handle_health), web.get("/metrics", self._handle_metrics)]
        )
        if self._sinks:
            app.add_routes(WebRoutes(self._sinks).definitions)
        # The default logger would let any client flood the log with malformed requests.
        silent_logger = logging.Logger("web", logging.CRITICAL)
        self._runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, logger=silent_logger
        )
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.SockSite(self._runner, self._socket).start())
        self._thread.start()
        url_host = f"[{self._host}]" if ":" in self._host else self._host
        url = f"http://{url_host}:{port}"
        log.info("Open %s/" if self._sinks else "Serving %s/healthz and /metrics", url)

    def close(self) -> None:
        """Stop the server thread if it is running, and close the socket."""
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._socket.close()
        self._loop.close()

    async def _handle_health(self, request: web.Request) -> web.Response:
        """Report the health of all rigs, or of the rig in the `rig` query parameter."""
        requested_name = request.query.get("rig")
        statuses = [job.get_status() for job in self._jobs if requested_name in (None, job.name)]
        is_healthy = statuses and all(map(_is_healthy, statuses))
        summaries = {status["name"]: _summarize_health(status) for status in statuses}
        return web.json_response(summaries, status=200 if is_healthy else 503)

    async def _handle_metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )


def _get_output_statuses(rig_status: dict[str, Any]) -> dict[str, Any]:
    """Return the status of each sink and of the detector, if there is one, by name."""
    detector_statuses = {"detector": rig_status["detector"]} if "detector" in rig_status else {}
    return rig_status["sinks"] | detector_statuses


def _is_healthy(rig_status: dict[str, Any]) -> bool:
    output_statuses = _get_output_statuses(rig_status).values()
    is_watching = not any(zone["fault"] for zone in rig_status["zones"].values())
    return rig_status["fusing"] and is_watching and all(status["up"] for status in output_statuses)


def _summarize_health(rig_status: dict[str, Any]) -> dict[str, Any]:
    """Return one rig's entry in the /healthz response."""
    component_statuses = rig_status["cameras"] | _get_output_statuses(rig_status)
    fault_reasons = {name: status["reason"] for name, status in component_statuses.items()}
    alignment_status = rig_status.get("alignment", {})  # A rig that has not started lacks the key.
    fault_reasons["alignment"] = alignment_status.get("reason")
    fault_reasons["gpu"] = rig_status.get("gpu_fault")
    zones = rig_status["zones"]
    fault_reasons |= {f"zone {name}": zone["fault"] for name, zone in zones.items()}
    if rig_status["error"]:
        fault_reasons = {"rig": rig_status["error"]}
    return {
        "fusing": rig_status["fusing"],
        **{name: status["state"] for name, status in rig_status["cameras"].items()},
        "alignment": alignment_status.get("state"),
        "overloaded": rig_status["overloaded"],
        "zones": {name: zone["state"] for name, zone in zones.items()},
        "faults": {name: reason for name, reason in fault_reasons.items() if reason},
    }
