"""The HTTP routes of the web UI. `docs/page.md` lists the routes that are public API."""

import asyncio
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import PurePath
from typing import Any

import cv2
from aiohttp import FormData, web

from duskfuse.runtime.core.config import SchemaT, StrictConfig, validate_config
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.service.events.dispatcher import EventDispatcher
from duskfuse.runtime.service.site import Strength
from duskfuse.runtime.service.web import rendering
from duskfuse.runtime.service.web.auth import STATIC_DIRECTORY
from duskfuse.runtime.service.web.rig_editor import AlignmentEditRequest, ZoneEditRequest
from duskfuse.runtime.service.web.web_sink import WebSink

NO_FRAME_MESSAGE = "This rig has no live picture."
DEFAULT_VIEW_WIDTH_PX = 1280
DEFAULT_EVENT_LIMIT = 100


class StrengthRequest(StrictConfig):
    """The body of `POST /rigs/NAME/strength`."""

    strength: Strength


class WebRoutes:
    """The request handlers for `sinks`, which maps each rig's name to its sink.

    Attributes:
        definitions: The routes, for `web.Application.add_routes`.
    """

    def __init__(self, sinks: dict[str, WebSink]) -> None:
        self._sinks = sinks
        rig_prefix = "/rigs/{rig:[^/]+}"
        self.definitions = [
            web.get(r"/{file:(\w+\.(css|js))?}", self._handle_static_file),
            web.get("/status", self._handle_status),
            web.get(f"{rig_prefix}/views", self._handle_views),
            web.get(f"{rig_prefix}/snapshot.png", self._handle_snapshot),
            web.get(f"{rig_prefix}/events", self._handle_events),
            web.get(f"{rig_prefix}/snapshots/{{name}}", self._handle_alarm_snapshot),
            web.post(f"{rig_prefix}/alignment", self._handle_alignment),
            web.post(f"{rig_prefix}/zones", self._handle_zones),
            web.post(f"{rig_prefix}/strength", self._handle_strength),
        ]

    def _find_sink(self, request: web.Request) -> WebSink:
        rig_name = request.match_info["rig"]
        if rig_name not in self._sinks:
            raise web.HTTPNotFound(
                text=f"There is no rig {rig_name}. The rigs are {', '.join(self._sinks)}."
            )
        return self._sinks[rig_name]

    async def _handle_static_file(self, request: web.Request) -> web.FileResponse:
        return web.FileResponse(STATIC_DIRECTORY / (request.match_info["file"] or "index.html"))

    async def _handle_status(self, _: web.Request) -> web.Response:
        response = web.json_response([sink.get_status() for sink in self._sinks.values()])
        response.enable_compression()  # The status shares a possibly slow link with the images.
        return response

    async def _handle_views(self, request: web.Request) -> web.Response:
        """Return JPEG views of one frame and that frame's metadata, as multipart form data.

        This is a long poll. The status is 204 if the latest frame number still equals `after`.
        """
        sink = self._find_sink(request)
        views = tuple(request.query.get("views", "fused").split(","))
        if len(views) > 2 or not rendering.VIEW_RENDERERS.keys() >= set(views):
            raise web.HTTPBadRequest(
                text=f"views must be one or two of {', '.join(rendering.VIEW_RENDERERS)}; "
                f"got {','.join(views)!r}."
            )
        previous_frame_number = _get_query_integer(request, "after", -1)
        width_px = _get_query_integer(request, "width", DEFAULT_VIEW_WIDTH_PX)
        latest = await sink.wait_for_frame(previous_frame_number)
        if not latest:
            return web.Response(status=503, text=NO_FRAME_MESSAGE)
        frame_number, frame, write_time = latest
        if frame_number == previous_frame_number:
            return web.Response(status=204)
        form = FormData()
        for view in rendering.select_available_views(frame, views):
            jpeg = await sink.get_jpeg(frame_number, frame, view, width_px)
            form.add_field("picture", jpeg, content_type="image/jpeg", filename=view)
        age_seconds = time.monotonic() - write_time
        metadata = _get_frame_metadata(frame) | {"number": frame_number, "age": age_seconds}
        form.add_field("facts", json.dumps(metadata))
        return web.Response(body=form())

    async def _handle_snapshot(self, request: web.Request) -> web.Response:
        frame = self._find_sink(request).job.get_current_frame()
        if not frame:
            return web.Response(status=503, text=NO_FRAME_MESSAGE)
        png = await asyncio.to_thread(lambda: cv2.imencode(".png", frame.fused)[1])
        return web.Response(body=png.tobytes(), content_type="image/png")

    async def _handle_events(self, request: web.Request) -> web.Response:
        dispatcher = self._find_sink(request).job.alarm_monitor.dispatcher
        limit = _get_query_integer(request, "limit", DEFAULT_EVENT_LIMIT)
        page = await asyncio.to_thread(_list_events, dispatcher, request.query.get("zone"), limit)
        response = web.json_response(page)
        response.enable_compression()
        return response

    async def _handle_alarm_snapshot(self, request: web.Request) -> web.Response:
        snapshots = self._find_sink(request).job.alarm_monitor.dispatcher.snapshots
        name = request.match_info["name"]
        if snapshots and (jpeg := await asyncio.to_thread(snapshots.read_snapshot, name)):
            return web.Response(body=jpeg, content_type="image/jpeg")
        raise web.HTTPNotFound(text="This snapshot is no longer stored.")

    async def _handle_alignment(self, request: web.Request) -> web.Response:
        editor = self._find_sink(request).editor
        body = await _parse_json_body(request, AlignmentEditRequest)
        return await _run_edit_in_thread(editor.edit_alignment, body)

    async def _handle_zones(self, request: web.Request) -> web.Response:
        editor = self._find_sink(request).editor
        body = await _parse_json_body(request, ZoneEditRequest)
        return await _run_edit_in_thread(editor.set_zone, body)

    async def _handle_strength(self, request: web.Request) -> web.Response:
        body = await _parse_json_body(request, StrengthRequest)
        stream = self._find_sink(request).job.stream
        if not stream:
            return web.Response(status=503, text="This rig is not running.")
        stream.strength = body.strength
        return web.Response(status=204)


def _list_events(dispatcher: EventDispatcher, zone_name: str | None, limit: int) -> dict[str, Any]:
    """Return the newest `limit` events of the zone `zone_name`, or of the rig if that is None."""
    history = dispatcher.history.get_events()
    matches = [event for event in reversed(history) if zone_name in (None, event["zone"])]
    events = []
    for event in matches[:limit]:
        name = PurePath(event.get("snapshot") or "").name
        is_stored = dispatcher.snapshots and dispatcher.snapshots.has_snapshot(name)
        events.append(event | {"snapshot": name if is_stored else None})
    zone_names = sorted({event["zone"] for event in history} - {None})
    return {"events": events, "total": len(matches), "zones": zone_names}


def _get_frame_metadata(frame: Frame) -> dict[str, Any]:
    # Otherwise, `camera_from_output` maps to the thermal camera.
    maps_to_visible = frame.visible or frame.registration
    return {
        "size": frame.size,
        "period": 1 / frame.fps,
        "visible_from_output": frame.camera_from_output[:2].tolist() if maps_to_visible else None,
        "detections": [
            {
                "name": detection.name,
                "confidence": round(detection.confidence, 2),
                "box": [*map(round, detection.box)],
                "age": frame.time - detection.time,
            }
            for detection in frame.detections
        ],
    }


def _get_query_integer(request: web.Request, name: str, default: int) -> int:
    """Return the query parameter `name` if it has 1 to 19 digits, and otherwise `default`."""
    text = request.query.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 20 else default


async def _parse_json_body(request: web.Request, schema: type[SchemaT]) -> SchemaT:
    # An HTML form on another site cannot send this content type, which prevents CSRF.
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType
    try:
        return validate_config(schema, await request.json(), "Invalid request")
    except ValueError as error:
        raise web.HTTPBadRequest(text=f"{summarize_error(error)}.") from None


async def _run_edit_in_thread(apply_edit: Callable[[SchemaT], str], body: SchemaT) -> web.Response:
    """Respond with the message from `apply_edit(body)`, or with status 400 if that raises.

    It runs in a daemon thread, so that a hung disk blocks neither images nor process exit.
    """
    response_future: Future[web.Response] = Future()

    def run_edit() -> None:
        try:
            response_future.set_result(web.Response(text=apply_edit(body)))
        except InputError as error:
            response_future.set_result(web.Response(status=400, text=str(error)))
        except Exception as error:
            message = f"The edit failed: {summarize_error(error)}."
            response_future.set_result(web.Response(status=400, text=message))

    response_future.set_running_or_notify_cancel()
    threading.Thread(target=run_edit, name="edit", daemon=True).start()
    return await asyncio.wrap_future(response_future)
