"""The viewer's HTTP server: loopback only, token-protected, and closed to cross-site writes."""

import asyncio
import json
import logging
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import xstatic.pkg.leaflet
from pydantic import ValidationError
from tornado import httpserver, netutil, web

from models.errors import ModelError, format_validation_error
from slidemaps.errors import NotFoundError, StaleVersionError, describe_error
from slidemaps.viewer.routes import MAX_STROKE_POINTS, ReadRoutes, WriteRoutes
from slidemaps.viewer.state import CohortState
from wsi.errors import SlideError

log = logging.getLogger(__name__)

STATIC_DIRECTORY = Path(__file__).with_name("static")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_JSON_TYPE = "application/json"
_IMAGE_TYPES = {".jpg": "image/jpeg", ".png": "image/png"}

_LOOPBACK = "127.0.0.1"
_MAX_BODY_BYTES = 64 * MAX_STROKE_POINTS


class _BaseHandler(web.RequestHandler):
    def set_default_headers(self) -> None:
        for name, value in _SECURITY_HEADERS.items():
            self.set_header(name, value)


class StaticHandler(_BaseHandler, web.StaticFileHandler):
    def get_content_type(self) -> str:
        # ES modules require this MIME type, and some systems map .js to a different one.
        is_script = str(self.absolute_path).endswith(".js")
        return "text/javascript" if is_script else super().get_content_type()


class ExpiredLinkHandler(_BaseHandler):
    """Responds to any URL without the token, and reveals nothing about the results."""

    def get(self) -> None:
        self.set_status(404)
        self.write((STATIC_DIRECTORY / "old-link.html").read_bytes())

    post = get


class _ApiHandler(_BaseHandler):
    def initialize(self, function: Callable[..., Any]) -> None:
        self._function = function

    async def call_endpoint(self, arguments: dict[str, Any]) -> None:
        try:
            content = await asyncio.to_thread(self._function, **arguments)
        except ValidationError as error:
            self.write_error_json(400, format_validation_error(error))
        except (SlideError, ModelError, OSError) as error:
            status = 404 if isinstance(error, NotFoundError) else 409
            self.write_error_json(
                status, describe_error(error), is_stale=isinstance(error, StaleVersionError)
            )
        except Exception as error:  # the page must display unexpected errors too
            log.exception("A viewer request failed.")
            self.write_error_json(500, describe_error(error))
        else:
            self.set_header(
                "Content-Type", _IMAGE_TYPES.get(Path(self.request.path).suffix, _JSON_TYPE)
            )
            self.write(content if isinstance(content, bytes) else json.dumps(content))

    def write_error_json(self, status: int, message: str, is_stale: bool = False) -> None:
        self.set_status(status)
        self.write({"error": message, "isStale": is_stale})


class GetHandler(_ApiHandler):
    async def get(self) -> None:
        # Tornado's own accessors would strip spaces and control characters from a slide's name.
        query = self.request.query_arguments.items()
        await self.call_endpoint(
            {name: values[-1].decode(errors="replace") for name, values in query}
        )


class PostHandler(_ApiHandler):
    async def post(self) -> None:
        if not self._is_same_origin():
            return self.write_error_json(403, "POST requires a same-origin JSON request")
        try:
            arguments = dict(json.loads(self.request.body))
        except (ValueError, TypeError, RecursionError):
            return self.write_error_json(400, "the request is not a JSON object")
        return await self.call_endpoint(arguments)

    def _is_same_origin(self) -> bool:
        """Check the origin. Browsers send it with each POST, and preflight cross-site JSON."""
        headers = self.request.headers
        is_same_host = urlsplit(headers.get("Origin", "")).netloc == self.request.host
        # Behind a proxy the Host header differs, so Sec-Fetch-Site takes precedence.
        fetch_site = headers.get("Sec-Fetch-Site", "same-origin" if is_same_host else "unknown")
        return fetch_site == "same-origin" and headers.get("Content-Type") == _JSON_TYPE


def _create_application(cohort: CohortState, token: str) -> web.Application:
    read_routes, write_routes = ReadRoutes(cohort), WriteRoutes(cohort)
    get_endpoints: dict[str, Callable[..., Any]] = {
        "slides": read_routes.list_slides,
        "versions": read_routes.get_versions,
        "slide": read_routes.get_slide,
        "outlines": read_routes.get_annotations,
        "marks": read_routes.get_corrections,
        "map": read_routes.get_map,
        "tile": read_routes.get_tile,
        "suggestions": read_routes.list_suggestions,
        r"slide\.jpg": read_routes.render_slide_tile,
        r"layer\.png": read_routes.render_layer_tile,
    }
    post_endpoints: dict[str, Callable[..., Any]] = {
        "mark": write_routes.apply_stroke,
        "undo": write_routes.undo_change,
        "save-model": write_routes.save_model,
    }
    static_options = {"path": STATIC_DIRECTORY, "default_filename": "index.html"}
    routes: list[Any] = [
        *(
            (f"/{token}/api/{url}", GetHandler, {"function": endpoint})
            for url, endpoint in get_endpoints.items()
        ),
        *(
            (f"/{token}/api/{url}", PostHandler, {"function": endpoint})
            for url, endpoint in post_endpoints.items()
        ),
        (rf"/{token}/(leaflet\.(?:js|css))", StaticHandler, {"path": xstatic.pkg.leaflet.BASE_DIR}),
        (rf"/{token}/(|[a-z/-]+\.(?:js|css))", StaticHandler, static_options),
        (f"/{token}", web.RedirectHandler, {"url": f"/{token}/", "permanent": False}),
        (r"/(old-link\.(?:js|css))", StaticHandler, static_options),
    ]
    return web.Application(
        routes, default_handler_class=ExpiredLinkHandler, log_function=lambda request: None
    )


class Viewer:
    """A viewer server that runs in a background thread. As a context manager, it closes on exit.

    Attributes:
        url: URL to open in a browser, including the access token.
        port: Port that the server listens on, on 127.0.0.1.
    """

    def __init__(self, cohort: CohortState, port: int) -> None:
        try:
            sockets = netutil.bind_sockets(port, _LOOPBACK)
        except OSError as error:
            raise SlideError(f"cannot use port {port} ({error.strerror}); change --port") from error
        # Other users of a shared machine can connect to loopback, so the URL contains a token.
        token = secrets.token_hex(16)
        self.port: int = sockets[0].getsockname()[1]
        self.url = f"http://{_LOOPBACK}:{self.port}/{token}/"
        self._close_event = threading.Event()

        async def serve_until_closed() -> None:
            application = _create_application(cohort, token)
            server = httpserver.HTTPServer(application, max_body_size=_MAX_BODY_BYTES)
            server.add_sockets(sockets)
            while not self._close_event.is_set():
                await asyncio.sleep(0.1)
            server.stop()
            await server.close_all_connections()

        self._thread = threading.Thread(
            target=asyncio.run, args=[serve_until_closed()], daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        """Block until the viewer is closed."""
        self._close_event.wait()

    def close(self) -> None:
        self._close_event.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
