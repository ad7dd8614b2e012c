"""A real coordinator and real sites, over TLS on loopback."""

import base64
import contextlib
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pandas as pd
import psutil
import pytest
import torch

import slidemaps
from models.errors import ModelError
from models.federation import protocol, server
from models.federation.client import run_client
from models.federation.keys import Keys
from models.federation.protocol import pack_weights, unpack_weights
from models.federation.server import run_server
from models.training.config import FederatedConfig
from tests.support import slides
from tests.support.images import write_labeled_dataset
from tests.support.outputs import build_command
from tests.support.slurm import find_free_port, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def address():
    return f"127.0.0.1:{find_free_port()}"


@pytest.fixture
def keys(tmp_path, address):
    return slidemaps.federate_keys(tmp_path / "keys", address=address, sites=["a", "b", "c"])


def create_unregistered_site(tmp_path, address):
    """Create a site that has the coordinator's certificate but is no longer registered."""
    key_directories = slidemaps.federate_keys(
        tmp_path / "keys", address=address, sites=["stranger"]
    )
    (key_directories["coordinator"] / "sites/stranger.pub").unlink()
    return key_directories["stranger"]


@contextlib.contextmanager
def start_processes(directory, commands):
    with contextlib.ExitStack() as stack:
        started = {}
        for name, arguments in commands.items():
            log = stack.enter_context((directory / f"{name}.log").open("w"))
            started[name] = subprocess.Popen(build_command(*arguments), stdout=log, stderr=log)
            stack.callback(started[name].kill)
        yield started


@pytest.mark.parametrize("averaging", [[], ["--local-steps", 4]], ids=["by-round", "by-steps"])
def test_federation_survives_killed_and_unregistered_sites(tmp_path, keys, address, run, averaging):
    sites = {name: keys[name] for name in "abc"} | {
        "stranger": create_unregistered_site(tmp_path, address)
    }
    data, model = write_labeled_dataset(tmp_path / "data", patients=12), tmp_path / "model"
    training = "--arch test_resnet --from-scratch --rounds 4 --batch-size 8 --local-epochs 6"
    commands = {
        "coordinator": [
            "federate",
            "serve",
            keys["coordinator"],
            "-o",
            model,
            *training.split(),
            *averaging,
            "--no-augment",
            "--learning-rate",
            3e-3,
        ],
        **{
            name: ["federate", "join", directory, data, "--mpp", 1, "-o", tmp_path / name]
            for name, directory in sites.items()
        },
    }

    def read_log(name):
        return (tmp_path / f"{name}.log").read_text()

    with start_processes(tmp_path, commands) as started:
        wait_until(lambda: "Training round 2" in read_log("c"), timeout_s=200)
        listening = [
            (name, "{}:{}".format(*connection.laddr))
            for name in ("coordinator", "a", "b")
            for connection in psutil.Process(started[name].pid).net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        started["c"].kill()
        exit_codes = {name: process.wait(200) for name, process in started.items()}
    assert exit_codes == {"coordinator": 0, "a": 0, "b": 0, "c": -9, "stranger": 1}, read_log(
        "coordinator"
    )
    assert listening == [("coordinator", address)]
    assert "has not registered" in read_log("stranger") and "Turned away" in read_log("coordinator")
    assert "Left out c: it dropped out" in read_log("coordinator")
    assert not any("Traceback" in read_log(name) for name in commands)
    trained = pd.read_csv(model / "training/rounds.csv").dropna(subset="train_loss")
    assert list(trained.query("round == 1").site) == ["a", "b", "c", "(all)"]
    assert list(trained.query("round == 4").site) == ["a", "b", "(all)"]
    weights = (model / "weights.safetensors").read_bytes()
    assert (tmp_path / "a/weights.safetensors").read_bytes() == weights

    [result] = run(slides.write_svs_slide(tmp_path / "slide.svs"), tmp_path / "out", model=model)
    assert result.status == "done" and set(result.tiles.label.dropna()) == {"benign", "malignant"}


def test_coordinator_rejects_code_submission(keys, address):
    from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

    coordinator = Keys.read(keys["coordinator"], is_coordinator=True)
    ssl_context = ssl.create_default_context(cafile=keys["a"] / "coordinator.crt")
    registered = {"flwr-public-key": base64.b64encode(coordinator.load_site_keys()["a"]).decode()}
    headers = {"content-type": "application/protobuf"}
    with (
        run_server(coordinator, None, 1),
        httpx.Client(verify=ssl_context, headers=headers) as client,
    ):

        def get_status(path, **options):
            return client.post(f"https://{address}{path}", **options).status_code

        non_fleet_paths = [path for _, path in PROTOBUF_REQUEST_TYPES if "/fleet/" not in path]
        assert "/v1/control/start-run" in non_fleet_paths
        assert {
            get_status(path, headers=registered) for path in [*non_fleet_paths, "/v1/fleet/get-fab"]
        } == {404}
        assert get_status("/v1/fleet/pull-messages") == 403
        assert get_status("/v1/fleet/pull-messages", headers=registered) == 401  # with no signature
        with pytest.raises(httpx.TransportError):
            client.post(f"http://{address}/v1/fleet/pull-messages")


def test_site_rejects_unknown_coordinator(tmp_path, keys, address):
    other = slidemaps.federate_keys(tmp_path / "other", address=address, sites=["a"])
    with (
        run_server(Keys.read(other["coordinator"], is_coordinator=True), None, 1),
        pytest.raises(ModelError, match="is not the coordinator"),
    ):
        run_client(Keys.read(keys["a"], is_coordinator=False), None, wait_s=30)


def test_stalled_site_is_excluded_until_it_replies(keys):
    released = threading.Event()

    def handle_request(request):
        released.wait(60)
        return protocol.pack_message(protocol.Message())

    def pack_request(step):
        return protocol.pack_message(protocol.Request(step=step, recipe=FederatedConfig()))

    coordinator = Keys.read(keys["coordinator"], is_coordinator=True)
    with ThreadPoolExecutor() as pool:
        site = pool.submit(
            run_client, Keys.read(keys["a"], is_coordinator=False), handle_request, 20
        )
        with run_server(coordinator, None, timeout_s=1) as link:
            wait_until(link.list_available)
            assert "no answer in 1 s" in link.send_request(["a"], pack_request("introduce"))["a"]
            assert link.list_available() == []
            released.set()
            wait_until(link.list_available)
        with run_server(
            coordinator, None, timeout_s=30
        ) as link:  # the site reconnects after a restart
            wait_until(link.list_available)
            assert protocol.unpack_message(
                link.send_request(["a"], pack_request("keep"))["a"], protocol.Message
            )
            assert protocol.unpack_message(site.result(30), protocol.Request).step == "keep"


def test_reply_from_disconnected_site_is_received(keys, monkeypatch):
    save_request = protocol.pack_message(protocol.Request(step="keep", recipe=FederatedConfig()))
    site_keys, reply = (
        Keys.read(keys["a"], is_coordinator=False),
        protocol.pack_message(protocol.Message()),
    )
    coordinator = Keys.read(keys["coordinator"], is_coordinator=True)
    with ThreadPoolExecutor() as pool, run_server(coordinator, None, timeout_s=30) as link:
        site = pool.submit(run_client, site_keys, lambda request: reply, 20)
        wait_until(link.list_available)
        poll_reply = server.FleetLink._poll_reply

        def poll_after_disconnect(self, name):
            site.result(30)
            return poll_reply(self, name)

        monkeypatch.setattr(server.FleetLink, "_poll_reply", poll_after_disconnect)
        assert link.send_request(["a"], save_request) == {"a": reply}


def test_weights_survive_serialization():
    sent = {
        "convolution": torch.rand(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "transposed": torch.rand(2, 3).T,
        "batches": torch.tensor(7),
    }
    serialized = pack_weights(protocol.pack_message(protocol.Message(), protocol.ArrayRecord(sent)))
    assert len(serialized["weights"]) == 1
    torch.testing.assert_close(
        dict(unpack_weights(serialized)["weights"].to_torch_state_dict()), sent, rtol=0, atol=0
    )


def test_coordinator_fails_without_sites(keys, tmp_path):
    with pytest.raises(ModelError, match="only 0 of 3 sites joined"):
        slidemaps.federate_serve(keys["coordinator"], tmp_path / "model", wait=0)


def test_keys_are_private_and_never_replaced(tmp_path, keys, address):
    before = (keys["a"] / "private.key").read_bytes()
    key_directories = slidemaps.federate_keys(tmp_path / "keys", address=address, sites=["a", "d"])
    assert (
        list(key_directories) == ["coordinator", "d"]
        and (keys["a"] / "private.key").read_bytes() == before
    )
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("private.key")} == {0}
    with pytest.raises(ModelError, match="name a site"):
        slidemaps.federate_keys(tmp_path / "keys", address=address, sites=["../up"])
    with pytest.raises(ModelError, match="is not the directory coordinator"):
        slidemaps.federate_serve(keys["a"], tmp_path / "model")
    shutil.copy(keys["a"] / "address", keys["a"] / "private.key")
    with pytest.raises(ModelError, match="damaged"):
        slidemaps.federate_join(keys["a"], tmp_path)
