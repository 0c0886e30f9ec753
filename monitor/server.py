"""The monitor's read-only HTTP routes, and the server thread that runs them."""

import asyncio
import hashlib
import mimetypes
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from ..stream.errors import SettingsError, VolstreamError
from .alerts import AlertSettings, parse_alert_settings
from .alerts.tracker import AlertTracker
from .alerts.webhook import WebhookSender
from .details import build_book_details, build_sparkline, build_symbol_details, list_upcoming_announcements
from .sources import RecordSource
from .updates import UpdateBroadcaster, VersionedRowTable

_MAX_SYMBOLS_PER_REQUEST = 100
# The Windows registry can map these suffixes to text/plain, which browsers reject.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml", ".html": "text/html"}


def _build_app(
    source: RecordSource, broadcaster: UpdateBroadcaster, hosts: Sequence[str], registry: CollectorRegistry | None
) -> Starlette:
    async def stream_updates(request: Request) -> Response:
        return StreamingResponse(
            broadcaster.stream_messages(), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"}
        )

    def get_sparklines(request: Request) -> Response:
        return _build_json_response([build_sparkline(source, symbol) for symbol in _parse_symbols(request)])

    def get_announcements(request: Request) -> Response:
        forecasts = [
            latest for symbol in _parse_symbols(request) if (latest := broadcaster.symbols.get_latest_record(symbol))
        ]
        return _build_json_response(list_upcoming_announcements(source, forecasts))

    def build_details_route(
        key_field: str, table: VersionedRowTable, build_details: Callable[[RecordSource, Any], Any]
    ) -> Route:
        def get_details(request: Request) -> Response:
            latest = table.get_latest_record(request.query_params.get(key_field, ""))
            return (
                _build_json_response(build_details(source, latest))
                if latest
                else PlainTextResponse(f"no such {key_field}", 404)
            )

        return Route(f"/api/{key_field}", get_details)

    async def get_readiness(request: Request) -> Response:
        return PlainTextResponse(broadcaster.failure or "ok", 503 if broadcaster.failure else 200)

    routes: list[Any] = [
        Route("/api/updates", stream_updates),
        Route("/api/sparklines", get_sparklines),
        Route("/api/announcements", get_announcements),
        build_details_route("symbol", broadcaster.symbols, build_symbol_details),
        build_details_route("book", broadcaster.books, build_book_details),
        Route("/healthz", lambda request: PlainTextResponse("ok")),
        Route("/readyz", get_readiness),
    ]
    if registry:
        render_metrics = partial(generate_latest, registry)
        routes.append(Route("/metrics", lambda request: Response(render_metrics(), media_type=CONTENT_TYPE_LATEST)))
    for suffix, media_type in _MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    return Starlette(
        routes=[*routes, Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)],
        exception_handlers={VolstreamError: lambda request, error: PlainTextResponse(str(error), 503)},
    )


def _parse_symbols(request: Request) -> list[str]:
    symbols = request.query_params.getlist("symbol")
    if len(symbols) > _MAX_SYMBOLS_PER_REQUEST:
        raise HTTPException(400, f"ask for at most {_MAX_SYMBOLS_PER_REQUEST} symbols at once, not {len(symbols)}")
    return symbols


def _build_json_response(content: Any) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; base-uri 'none'; frame-ancestors 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]


@contextmanager
def serve_in_background(
    source: RecordSource,
    host: str = "127.0.0.1",
    port: int = 0,
    registry: CollectorRegistry | None = None,
    *,
    allowed_hosts: Sequence[str] = (),
    alerts: AlertSettings | None = None,
) -> Iterator[str]:
    """Serve the monitor for `source` in a background thread, and yield its URL.

    `port` 0 selects a free port, and `registry` is served at /metrics. `alerts` defaults to the default rules with no
    webhook. To prevent DNS rebinding, a request's Host header must be a loopback name, `host` or one of
    `allowed_hosts`. Raise `SettingsError` if an allowed host is malformed or the port cannot be bound.
    """
    if invalid_hosts := [
        hostname for hostname in allowed_hosts if "*" in hostname.removeprefix("*.") and hostname != "*"
    ]:
        raise SettingsError(f"an allowed host is a name, *.domain or *, not {invalid_hosts[0]!r}")
    hostname = _WILDCARD_TO_LOOPBACK.get(host, host)
    hostname = f"[{hostname}]" if ":" in hostname else hostname
    broadcaster = _create_broadcaster(source, alerts or parse_alert_settings({}), port)
    app = _build_app(source, broadcaster, [*_LOOPBACK_HOSTS, hostname, *allowed_hosts], registry)
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        headers=_HEADERS,
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    with _create_listener(host, port) as listener:
        thread = threading.Thread(
            target=asyncio.run, args=[_serve(server, listener, broadcaster)], name="monitor", daemon=True
        )
        thread.start()
        try:
            yield f"http://{hostname}:{listener.getsockname()[1]}/"
        finally:
            broadcaster.is_closing = server.should_exit = True
            thread.join()


async def _serve(server: uvicorn.Server, listener: socket.socket, broadcaster: UpdateBroadcaster) -> None:
    """Run both until `server` exits. If either raises, the other is cancelled and the error propagates."""
    async with asyncio.TaskGroup() as tasks:
        broadcast_task = tasks.create_task(broadcaster.run())
        await server.serve([listener])
        broadcast_task.cancel()


def _create_broadcaster(source: RecordSource, alerts: AlertSettings, port: int) -> UpdateBroadcaster:
    alert_tracker = AlertTracker(alerts.rules)
    if not alerts.webhook:
        return UpdateBroadcaster(source, alert_tracker, None)
    # The port gives concurrent monitors separate state files.
    state_id = hashlib.sha256(f"{source.description} {port} {alerts.webhook}".encode()).hexdigest()[:16]
    webhook = WebhookSender(
        alerts.webhook,
        source.description,
        alert_tracker,
        alerts.state_directory and alerts.state_directory / f"{state_id}.json",
    )
    webhook.restore_alerts(source.get_time())
    return UpdateBroadcaster(source, alert_tracker, webhook)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise SettingsError(f"cannot serve the monitor on {host}:{port}: {error}; try another --port") from None
