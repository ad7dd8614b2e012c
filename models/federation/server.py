"""The coordinator's HTTPS server, which exchanges messages with sites through Flower's Fleet API.

A stock SuperLink also serves a Control API on the sites' port, through which anyone can submit
an app for the sites to run. This server has no such route.
"""

import base64
import contextlib
import logging
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware import Middleware
from flwr.app import Message, Metadata, RecordDict
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint

from models.errors import ModelError
from models.federation import flower
from models.federation.keys import CERTIFICATE, PRIVATE_KEY, Keys, parse_address
from models.federation.protocol import pack_weights, unpack_weights

log = logging.getLogger(__name__)

_POLL_S = 0.05
_DROPPED_OUT = "it dropped out"
_MESSAGE_TTL_S = 10 * 365 * 86400

_HEARTBEAT_INTERVAL_S = 5
# Longer than httpx's 5 s, so that a site never reuses a connection that the server is closing.
_IDLE_CONNECTION_TIMEOUT_S = 60
_MAX_REQUEST_BYTES = 16_000_000  # Flower sends weights in pieces of 5 MB


class _PendingRequest(NamedTuple):
    message_id: str
    joined_at: str  # a site that has joined again since has forgotten the request


class FleetLink:
    def __init__(
        self, state: flower.InMemoryLinkState, sites: Mapping[str, bytes], timeout_s: float
    ) -> None:
        self.names, self._state, self._timeout_s = sorted(sites), state, timeout_s
        owner = (flower.NOOP_FLWR_AID, flower.NOOP_ACCOUNT_NAME)
        self._nodes = {name: state.create_node(*owner, key, 0) for name, key in sites.items()}
        # Flower passes messages only within a running run. This one has no app for sites to fetch.
        self._run_id = state.create_run(
            None,
            None,
            None,
            {},
            flower.NOOP_FEDERATION_ID,
            None,
            owner[0],
            flower.TaskType.SERVER_APP,
        )
        task = state.get_run_info(run_ids=[self._run_id])[0].primary_task_id
        assert task is not None
        state.claim_task(task)
        state.activate_task(task)
        self._task = task
        self._pending: dict[str, _PendingRequest] = {}

    def send_heartbeat(self) -> None:
        """Keep the run alive: Flower ends it after a minute without a heartbeat."""
        self._state.acknowledge_task_heartbeat(self._task)

    def list_available(self) -> list[str]:
        for name in list(self._pending):
            self._poll_reply(name)  # a late reply is dropped, and frees its site
        return [n for n in self.names if self._get_join_time(n) and n not in self._pending]

    def send_request(self, names: list[str], request: RecordDict) -> Mapping[str, RecordDict | str]:
        request = pack_weights(request)
        with flower.no_object_id_recompute():
            for name in names:
                self._send(name, request)
        replies: dict[str, RecordDict | str] = {}
        deadline = time.monotonic() + self._timeout_s
        while len(replies) < len(names) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            for name in names:
                if name not in replies and (outcome := self._poll_reply(name)) is not None:
                    replies[name] = outcome
        timeout_reason = f"it gave no answer in {self._timeout_s:g} s (--round-timeout)"
        return {name: replies.get(name, timeout_reason) for name in names}

    def _get_join_time(self, name: str) -> str:
        """Return when the site last connected, or an empty string if it is offline."""
        [node] = self._state.get_node_info(node_ids=[self._nodes[name]])
        return node.last_activated_at if node.status == flower.NodeStatus.ONLINE else ""

    def _send(self, name: str, request: RecordDict) -> None:
        metadata = Metadata(
            run_id=self._run_id,
            message_id="",
            src_node_id=flower.SUPERLINK_NODE_ID,
            dst_node_id=self._nodes[name],
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=_MESSAGE_TTL_S,
            message_type="train",
        )
        message = flower.make_message(metadata, request)
        envelope, objects = flower.seal_message(message), flower.get_all_nested_objects(message)
        store = self._state.object_store
        for missing in store.preregister(self._run_id, flower.get_object_tree(message)):
            store.put(missing, objects[missing].deflate())
        self._state.store_message_ins(envelope)
        self._pending[name] = _PendingRequest(
            envelope.metadata.message_id, self._get_join_time(name)
        )

    def _poll_reply(self, name: str) -> RecordDict | str | None:
        """Return the complete reply, the reason for a failure, or None while pending."""
        pending, joined_at = self._pending[name], self._get_join_time(name)
        reply_id, envelope = flower.get_stored_reply(self._state, pending.message_id)
        outcome = self._read_content(envelope) if envelope else None
        if outcome is None and (not joined_at or joined_at != pending.joined_at):
            outcome = _DROPPED_OUT
        if outcome is not None:
            self._state.delete_messages({pending.message_id})
            self._state.object_store.delete(pending.message_id)
            if reply_id:
                self._state.object_store.delete(reply_id)
            del self._pending[name]
        return outcome

    def _read_content(self, envelope: Message) -> RecordDict | str | None:
        if envelope.has_error():
            return _DROPPED_OUT
        store, root = self._state.object_store, envelope.metadata.message_id
        try:
            parts = [
                part.object_id for part in flower.iterate_object_tree(store.get_object_tree(root))
            ]
            contents = {part: store.get(part) or b"" for part in parts}
            if not all(contents.values()):  # upload in progress
                return None
            return unpack_weights(flower.inflate_object_from_contents(root, contents).content)  # type: ignore[attr-defined]
        except Exception:  # a malformed message excludes only its sender
            return "its message cannot be read"


@contextlib.contextmanager
def run_server(keys: Keys, listen: str | None, timeout_s: float) -> Iterator[FleetLink]:
    if not (sites := keys.load_site_keys()):
        raise ModelError(f"{keys.directory} registers no site; add some with `federate keys`")
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    states = flower.LinkStateFactory(
        flower.FLWR_IN_MEMORY_DB_NAME, flower.NoOpFederationManager(), flower.ObjectStoreFactory()
    )
    link = FleetLink(cast(flower.InMemoryLinkState, states.state()), sites, timeout_s)
    config = uvicorn.Config(
        _create_app(states, list(sites.values())),
        ssl_certfile=keys.directory / CERTIFICATE,
        ssl_keyfile=keys.directory / PRIVATE_KEY,
        ws="none",
        log_config=None,
        log_level="critical",
        timeout_graceful_shutdown=2,
        timeout_keep_alive=_IDLE_CONNECTION_TIMEOUT_S,
    )
    address = listen or keys.address
    try:
        listener = socket.create_server(parse_address(address))
    except OSError as error:
        raise ModelError(f"cannot listen on {address}: {error.strerror}; see --listen") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def send_heartbeat() -> None:
        link.send_heartbeat()

    config.callback_notify, config.timeout_notify = send_heartbeat, _HEARTBEAT_INTERVAL_S
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    log.info("Listening on %s for %s", address, ", ".join(sites))
    try:
        yield link
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


def _create_app(states: flower.LinkStateFactory, public_keys: list[bytes]) -> FastAPI:
    registered = {base64.b64encode(key).decode() for key in public_keys}
    paths = {route.path for route in flower.fleet_router.routes} - {"/v1/fleet/get-fab"}  # type: ignore[attr-defined]

    async def filter_request(request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Reject unregistered keys before reading the body. Flower then verifies the signature."""
        if request.method != "POST" or request.url.path not in paths:
            return Response(status_code=404)
        if request.headers.get(flower.FLEET_HTTP_PUBLIC_KEY_HEADER) not in registered:
            log.warning("Turned away a site whose key is not registered")
            return Response(status_code=403)
        length = request.headers.get("content-length", "")
        if "transfer-encoding" in request.headers or int(length or 0) > _MAX_REQUEST_BYTES:
            return Response(status_code=413)
        return await call_next(request)

    app = FastAPI(
        openapi_url=None,
        middleware=[
            Middleware(BaseHTTPMiddleware, dispatch=filter_request),
            Middleware(BaseHTTPMiddleware, dispatch=flower.http_error_translator),
            Middleware(flower.ProtobufTranslationMiddleware),
            Middleware(flower.NodeAuthMiddleware),
        ],
    )
    app.state.linkstate_factory, app.state.enable_supernode_auth = states, True
    app.include_router(flower.fleet_router)
    return app
