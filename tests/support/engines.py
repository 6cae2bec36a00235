"""Builds and runs the images with a Docker engine or, if none is available, with buildah's chroot isolation.

`DockerEngine` and `BuildahEngine` have the same methods. Containers use the host's network.
"""

import gc
import json
import os
import shutil
import ssl
import subprocess
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import docker

from scripts.stack.child import ChildProcess
from scripts.stack.programs import install_conda_package
from tests.support.constants import REPOSITORY_ROOT

DOCKERFILE = "compose/Dockerfile"
CONTAINER_UID = 10001
EXIT_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 30
LOG_TAIL_LENGTH = 2000

PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
BUILDAH_BASE_IMAGE = f"localhost/user-activity-base-python{PYTHON_VERSION}"
BUILDAH_ISOLATION_OPTIONS = ("--isolation=chroot", "--network=host")


class Image(NamedTuple):
    id: str
    config: dict  # The `Config` object of `docker image inspect`.


def create_container_engine(work_directory):
    # The Docker SDK leaks a socket if it cannot connect.
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        with suppress(docker.errors.DockerException):
            return DockerEngine(docker.from_env())
        gc.collect()
    return BuildahEngine(work_directory)


class DockerEngine:
    def __init__(self, client):
        self._client = client
        self._containers = []

    def build_image(self, target):
        image, _ = self._client.images.build(path=str(REPOSITORY_ROOT), dockerfile=DOCKERFILE, target=target, rm=True)
        return Image(id=image.id, config=image.attrs["Config"])

    def start_container(self, image, environment, entrypoint=None):
        container = self._client.containers.run(
            image.id, environment=environment, entrypoint=entrypoint, network_mode="host", read_only=True, detach=True
        )
        self._containers.append(container)
        return container

    def wait_for_exit(self, container):
        """Return the exit code."""
        return container.wait(timeout=EXIT_TIMEOUT_SECONDS)["StatusCode"]

    def stop_container(self, container):
        """Send SIGTERM to the entry point, and return the exit code."""
        container.stop(timeout=STOP_TIMEOUT_SECONDS)
        return self.wait_for_exit(container)

    def restart_container(self, container):
        container.start()

    def list_modified_paths(self, container):
        return [change["Path"] for change in container.diff() or ()]

    def close(self):
        for container in self._containers:
            print(container.logs().decode()[-LOG_TAIL_LENGTH:])
            container.remove(force=True)


class BuildahEngine:
    """buildah cannot mount the root file system read-only. `list_modified_paths` shows that nothing writes to it."""

    def __init__(self, work_directory):
        self._work_directory = work_directory
        self._containers = []
        self._image_ids = []
        if BUILDAH_BASE_IMAGE not in run_buildah("images"):
            _build_base_image()

    def build_image(self, target):
        options = [*BUILDAH_ISOLATION_OPTIONS, "--pull-never", "--format=docker", "--layers", "--quiet"]
        options += [f"--build-arg=BASE={BUILDAH_BASE_IMAGE}", f"--target={target}", f"--file={DOCKERFILE}"]
        image_id = run_buildah("build", *options, ".").split()[-1]
        self._image_ids.append(image_id)
        description = json.loads(run_buildah("inspect", "--type=image", image_id))
        return Image(id=image_id, config=description["Docker"]["config"])

    def start_container(self, image, environment, entrypoint=None):
        name = run_buildah("from", "--pull-never", image.id)
        options = [*BUILDAH_ISOLATION_OPTIONS, f"--volume={self._create_shm_directory(name)}:/dev/shm"]
        options += [f"--env={variable}={value}" for variable, value in environment.items()]
        container_command = entrypoint or image.config["Entrypoint"] + image.config["Cmd"]
        command = ["buildah", "run", *options, name, "--", *container_command]
        container = ChildProcess(name, command, self._work_directory / f"{name}.log").start()
        self._containers.append(container)
        return container

    def wait_for_exit(self, container):
        """Return the exit code."""
        return container.process.wait(EXIT_TIMEOUT_SECONDS)

    def stop_container(self, container):
        """Send SIGTERM to the entry point, and return the exit code."""
        names_by_process = container.inspect_process_tree("name")
        entry_point = next(process for process, name in names_by_process.items() if name == "user-activity")
        entry_point.terminate()
        return self.wait_for_exit(container)

    def restart_container(self, container):
        container.start()

    def list_modified_paths(self, container):
        root_directory = run_buildah("mount", container.name)
        command = ["find", root_directory, "-xdev", "-uid", str(CONTAINER_UID)]
        return subprocess.check_output(command, text=True).split()

    def close(self):
        for container in self._containers:
            if container.process.poll() is None:
                self.stop_container(container)
            print(container.log_path.read_text()[-LOG_TAIL_LENGTH:])
            run_buildah("rm", container.name)
        if self._image_ids:
            run_buildah("rmi", *self._image_ids)

    def _create_shm_directory(self, container_name):
        directory = self._work_directory / container_name
        directory.mkdir()
        directory.chmod(0o1777)
        return directory


def run_buildah(*arguments):
    """Assert that the command succeeds, and return its standard output."""
    result = subprocess.run(["buildah", *arguments], capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert result.returncode == 0, result.stdout[-LOG_TAIL_LENGTH:] + result.stderr[-LOG_TAIL_LENGTH:]
    return result.stdout.strip()


def _build_base_image():
    """Build a substitute for the Dockerfile's base image, so that the test needs no container registry.

    It contains Debian, Python from conda-forge (Debian's is too old), and the host's CA certificates for pip.
    """
    python_prefix = install_conda_package(f"Python {PYTHON_VERSION}", f"python={PYTHON_VERSION}")
    ca_bundle_path = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    with tempfile.TemporaryDirectory() as root_directory:
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root_directory], check=True)
        # A conda environment contains its own absolute path, so it has the same path in the image.
        shutil.copytree(python_prefix, Path(root_directory, python_prefix.relative_to("/")), symlinks=True)
        shutil.copyfile(ca_bundle_path, Path(root_directory, "ca-bundle.pem"))
        container_name = run_buildah("from", "scratch")
        run_buildah("add", container_name, root_directory, "/")
    search_path = f"{python_prefix}/bin:/usr/sbin:/usr/bin"
    run_buildah("config", "--env=PIP_CERT=/ca-bundle.pem", f"--env=PATH={search_path}", container_name)
    run_buildah("commit", "--rm", "--format=docker", container_name, BUILDAH_BASE_IMAGE)
