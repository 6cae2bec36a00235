"""The Compose file and the images."""

import json
import subprocess
from contextlib import closing
from http import HTTPStatus

import pytest

from scripts.stack.child import reserve_free_port, wait_until
from scripts.stack.identity import build_sign_in_event
from scripts.stack.process import ServiceProcess
from scripts.stack.programs import install_conda_package
from tests.support.constants import ANNA, BORIS, REPOSITORY_ROOT, SESSION_ENDED_TOPIC, SESSION_LINKED_TOPIC
from tests.support.engines import CONTAINER_UID, create_container_engine
from tests.support.tracker_client import TrackerClient

pytestmark = pytest.mark.tools

PROCESS_NAMES = ["consumer", "relay", "api", "tracker", "closer"]
DEVELOPMENT_MODULE_NAMES = ["benchmarks", "mypy", "pip", "pytest", "rattler", "tests"]


@pytest.fixture(scope="module")
def compose_services():
    """The services of compose.yaml, as Docker Compose parses them."""
    prefix = install_conda_package("Docker Compose", "docker-compose")
    executable_path = next(prefix.rglob("docker-compose"))
    command = [executable_path, "--file", REPOSITORY_ROOT / "compose/compose.yaml", "--profile", "*"]
    return json.loads(subprocess.check_output([*command, "config", "--format", "json"]))["services"]


@pytest.fixture
def container_engine(world_readable_directory):
    world_readable_directory.chmod(0o755)
    with closing(create_container_engine(world_readable_directory)) as engine:
        yield engine


def test_compose_publishes_ports_only_on_loopback(compose_services):
    ports = [port for service in compose_services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


@pytest.mark.parametrize("name", PROCESS_NAMES)
def test_compose_process_is_read_only_and_depends_only_on_migration(compose_services, name):
    service = compose_services[name]
    assert service["build"]["target"] == name
    assert service["read_only"] is True
    assert list(service["depends_on"]) == ["migrate"]


def test_compose_bind_mounts_refer_to_existing_files(compose_services):
    volumes = [volume for service in compose_services.values() for volume in service.get("volumes", ())]
    source_paths = [REPOSITORY_ROOT / volume["source"] for volume in volumes if volume["type"] == "bind"]
    assert [path for path in source_paths if not path.is_file()] == []


@pytest.mark.timeout(900)
def test_images_process_sign_ins_across_relay_restart(
    harness, empty_db, kafka_client, compose_services, container_engine, tmp_path
):
    def run_to_completion(image, environment, command):
        return container_engine.wait_for_exit(container_engine.start_container(image, environment, command))

    images = {name: container_engine.build_image(name) for name in PROCESS_NAMES}
    for name, image in images.items():
        assert image.config["User"] == f"{CONTAINER_UID}:{CONTAINER_UID}", name
        assert "UA_HOST=0.0.0.0" in image.config["Env"], name
    # The images differ only in their configuration, so one represents the files of all.
    script = f"import importlib.util; assert not any(map(importlib.util.find_spec, {DEVELOPMENT_MODULE_NAMES}))"
    assert run_to_completion(images["consumer"], {}, ["python", "-c", script]) == 0

    settings = harness.settings | {"UA_DATABASE_URL": empty_db.url, "UA_HOST": "127.0.0.1"}
    assert run_to_completion(images["consumer"], settings, compose_services["migrate"]["entrypoint"]) == 0

    containers = {}
    http_clients = {}
    for name, image in images.items():
        environment = settings | {"UA_PORT": str(reserve_free_port())}
        containers[name] = container_engine.start_container(image, environment)
        # This `ServiceProcess` is never started. It only sends requests to the container's port.
        http_clients[name] = ServiceProcess(name, tmp_path, environment)
        wait_until(f"container {name} to be ready", http_clients[name].is_ready)
        _command_type, *health_check_command = image.config["Healthcheck"]["Test"]
        assert run_to_completion(image, environment, health_check_command) == 0, name

    # A sign-in links a guest session, and the relay publishes the event.
    tracker_client = TrackerClient(http_clients["tracker"], harness.issuer)
    anonymous_id = tracker_client.anonymous_id
    assert tracker_client.post_route("start").status_code == HTTPStatus.NO_CONTENT
    kafka_client.produce_messages(build_sign_in_event(anonymous_id, ANNA))
    assert kafka_client.read_topic(SESSION_LINKED_TOPIC, min_record_count=1)[0].json["UserId"] == ANNA

    # Without the relay, a user switch takes effect, and its event is published after the restart.
    assert container_engine.stop_container(containers["relay"]) == 0
    kafka_client.produce_messages(build_sign_in_event(anonymous_id, BORIS))
    wait_until("the user switch", lambda: harness.get_link(http_clients["api"], anonymous_id).json()["UserId"] == BORIS)
    assert kafka_client.read_topic(SESSION_ENDED_TOPIC) == []
    container_engine.restart_container(containers["relay"])
    assert kafka_client.read_topic(SESSION_ENDED_TOPIC, min_record_count=1)[0].json["UserId"] == ANNA

    for name, container in containers.items():
        assert container_engine.stop_container(container) == 0, name
        assert container_engine.list_modified_paths(container) == [], name
