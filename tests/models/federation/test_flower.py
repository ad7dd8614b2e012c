"""Checks of the Flower internals in use, which an upgrade can break."""

import ast
from pathlib import Path

from flwr.app import Message, Metadata, RecordDict

import models
from models.federation import flower

INTERNALS = """
    FLEET_HTTP_PUBLIC_KEY_HEADER FLWR_IN_MEMORY_DB_NAME FleetHttpClient HEARTBEAT_MIN_INTERVAL
    InMemoryLinkState LinkStateFactory NOOP_ACCOUNT_NAME NOOP_FEDERATION_ID NOOP_FLWR_AID
    NoOpFederationManager Node NodeAuthHttpInterceptor NodeAuthMiddleware NodeStatus ObjectPullError
    ObjectPushError ObjectStoreFactory ProtobufTranslationMiddleware SUPERLINK_NODE_ID
    SendNodeHeartbeatRequest TaskType aggregate_arrayrecords fleet_pb2 get_all_nested_objects
    get_object_tree http_error_translator inflate_object_from_contents iterate_object_tree
    make_message make_pull_object_fn_protobuf make_push_object_fn_protobuf message_from_proto
    message_to_proto no_object_id_recompute pull_and_inflate_object_from_tree push_objects
    remove_content_from_message router
"""


def list_internal_imports(path):
    nodes = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom)]
    inner = [n for n in nodes if n.module.startswith("flwr") and n.module != "flwr.app"]
    return sorted(alias.name for node in inner for alias in node.names)


def test_flower_internals_confined_to_one_module():
    root = Path(models.__file__).parents[1]
    sources = [*root.glob("models/**/*.py"), *root.glob("slidemaps/**/*.py")]
    actual = {path.name: names for path in sources if (names := list_internal_imports(path))}
    assert actual == {"flower.py": INTERNALS.split()}


def test_flower_private_fields_exist():
    factory = flower.LinkStateFactory(
        flower.FLWR_IN_MEMORY_DB_NAME, flower.NoOpFederationManager(), flower.ObjectStoreFactory()
    )
    assert flower.get_stored_reply(factory.state(), "unanswered") == ("", None)
    metadata = Metadata(1, "", 1, 2, "", "", 0, 1, "train")
    message: Message = flower.make_message(metadata, RecordDict())
    assert flower.seal_message(message).metadata.message_id == message.object_id
