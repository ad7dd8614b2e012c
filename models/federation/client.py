"""A site's client. It opens only outbound connections and never fetches a Flower app."""

import contextlib
import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterator

import httpx
from flwr.app import Message, RecordDict

from models.errors import ModelError
from models.federation import flower
from models.federation.keys import CERTIFICATE, Keys, serialize_public_key
from models.federation.protocol import Request, pack_weights, unpack_message, unpack_weights

log = logging.getLogger(__name__)

_POLL_S = 0.25
_RETRY_S = 1
_CONNECTION_ERRORS = (httpx.HTTPError, flower.ObjectPullError, flower.ObjectPushError)


def run_client(
    keys: Keys, handler: Callable[[RecordDict], RecordDict], wait_s: float
) -> RecordDict:
    """Handle requests until the coordinator sends the final model, and return that request.

    After each lost connection or coordinator restart, retry for up to `wait_s` seconds.
    """
    key, deadline = keys.load_private_key(), time.monotonic() + wait_s
    client = flower.FleetHttpClient.from_server_address(
        keys.address,
        insecure=False,
        root_certificates=(keys.directory / CERTIFICATE).read_bytes(),
        interceptors=[flower.NodeAuthHttpInterceptor(key, key.public_key())],
    )
    log.info("Joining %s", keys.address)
    with client:
        while True:
            try:
                with _activate_node(client, serialize_public_key(key.public_key())) as node:
                    try:
                        return _serve_requests(client, node, handler)
                    finally:
                        deadline = time.monotonic() + wait_s
            except _CONNECTION_ERRORS as error:
                _raise_if_fatal(error, keys)
                if time.monotonic() > deadline:
                    raise ModelError(
                        f"the coordinator at {keys.address} has not let this site in for "
                        f"{wait_s:g} s (--wait): {_describe_error(error)}"
                    ) from error
                time.sleep(_RETRY_S)


def _describe_error(error: Exception) -> str:
    if not isinstance(error, httpx.HTTPStatusError):
        return str(error) or type(error).__name__
    if error.response.status_code == httpx.codes.UNAUTHORIZED:
        return "check that both machines' clocks are right"
    return "check that the same key is not in use elsewhere"


def _raise_if_fatal(error: BaseException, keys: Keys) -> None:
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 403:
        raise ModelError(
            f"the coordinator has not registered the key in {keys.directory}; ask its operator for "
            "this site's key directory"
        ) from error
    cause: BaseException | None = error
    while cause := cause and (cause.__cause__ or cause.__context__):
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise ModelError(
                f"{keys.address} is not the coordinator that {keys.directory} is for "
                f"({cause.verify_message}); nothing was sent"
            ) from error


@contextlib.contextmanager
def _activate_node(client: flower.FleetHttpClient, public_key: bytes) -> Iterator[flower.Node]:
    request = flower.fleet_pb2.ActivateNodeRequest(
        public_key=public_key, heartbeat_interval=flower.HEARTBEAT_MIN_INTERVAL
    )
    node, stopped = flower.Node(node_id=client.ActivateNode(request).node_id), threading.Event()
    log.info("Joined")

    def send_heartbeats() -> None:
        heartbeat = flower.SendNodeHeartbeatRequest(
            node=node, heartbeat_interval=flower.HEARTBEAT_MIN_INTERVAL
        )
        while not stopped.wait(flower.HEARTBEAT_MIN_INTERVAL / 3):
            with contextlib.suppress(httpx.HTTPError):
                client.SendNodeHeartbeat(heartbeat)

    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield node
    finally:
        stopped.set()
        heartbeat_thread.join()
        with contextlib.suppress(httpx.HTTPError):
            client.DeactivateNode(flower.fleet_pb2.DeactivateNodeRequest(node_id=node.node_id))


def _serve_requests(
    client: flower.FleetHttpClient, node: flower.Node, handler: Callable[[RecordDict], RecordDict]
) -> RecordDict:
    while True:
        response = client.PullMessages(flower.fleet_pb2.PullMessagesRequest(node=node))
        if not response.messages_list:
            time.sleep(_POLL_S)
            continue
        envelope = flower.message_from_proto(response.messages_list[0])
        message = flower.pull_and_inflate_object_from_tree(
            response.message_object_trees[0],
            flower.make_pull_object_fn_protobuf(client.PullObject, node, envelope.metadata.run_id),
            lambda _: None,  # the coordinator clears a request away once it has the reply
            return_type=Message,
        )
        content = unpack_weights(message.content)
        request = unpack_message(content, Request)
        if request.step == "train" and not request.part:
            log.info("Training round %d of %d", request.round, request.recipe.rounds)
        _push_reply(client, node, Message(pack_weights(handler(content)), reply_to=envelope))
        if request.step == "leave":
            raise ModelError(f"the coordinator sent this site away: {request.reason}")
        if request.step == "keep":
            return content


def _push_reply(client: flower.FleetHttpClient, node: flower.Node, reply: Message) -> None:
    with flower.no_object_id_recompute():
        request = flower.fleet_pb2.PushMessagesRequest(
            node=node,
            messages_list=[flower.message_to_proto(flower.seal_message(reply))],
            message_object_trees=[flower.get_object_tree(reply)],
        )
        response = client.PushMessages(request)
        push = flower.make_push_object_fn_protobuf(
            client.PushObject, node, reply.metadata.run_id, response.session_id
        )
        objects = flower.get_all_nested_objects(reply)
        flower.push_objects(objects, push, object_ids_to_push=set(response.objects_to_push))
