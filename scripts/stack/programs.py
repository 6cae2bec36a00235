"""Locates PostgreSQL, Java and Kafka. What is not installed is downloaded once into a cache directory."""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import ssl
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, pkcs12

from runtime.errors import CommandError

MIN_POSTGRES_VERSION = 15
MIN_JAVA_VERSION = 17  # Kafka 4 requires it.

_TRUSTSTORE_FILE_NAME = "trust.p12"
_TRUSTSTORE_PASSWORD = "public"  # The format requires a password. The file contains only public certificates.


def find_postgres_bin_directory() -> Path:
    """Return the directory that contains `initdb` and `postgres`."""
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    for initdb_path in (shutil.which("initdb"), *debian_paths):
        if initdb_path and _get_major_version(initdb_path) >= MIN_POSTGRES_VERSION:
            return Path(initdb_path).resolve().parent
    prefix = install_conda_package(f"PostgreSQL {MIN_POSTGRES_VERSION} or later", f"postgresql>={MIN_POSTGRES_VERSION}")
    return prefix / "bin"


def find_java() -> Path:
    """Return the path of the `java` executable."""
    if system_java_path := _find_system_java():
        return system_java_path
    prefix = install_conda_package(f"Java {MIN_JAVA_VERSION} or later", f"openjdk>={MIN_JAVA_VERSION}")
    return prefix / "lib/jvm/bin/java"


def resolve_classpath(pom_path: Path) -> str:
    """Return the class path with the dependencies of a Maven POM. Raises `CommandError` if the download fails."""
    directory = _get_or_download(pom_path.stem, pom_path.read_text(), partial(_download_jars, pom_path))
    return str(directory / "*")


def install_conda_package(display_name: str, spec: str) -> Path:
    """Install the conda-forge package `spec`, such as `postgresql>=15`, and return its environment's prefix."""
    package_name = re.split(r"\W", spec)[0]
    return _get_or_download(package_name, spec, partial(_download_conda_package, display_name, spec))


@cache
def _find_system_java() -> Path | None:
    java_path = shutil.which("java")
    if java_path and _get_major_version(java_path) >= MIN_JAVA_VERSION:
        return Path(java_path)
    return None


def _download_jars(pom_path: Path, directory: Path) -> None:
    directory.mkdir()
    shutil.copy(pom_path, directory / "pom.xml")
    environment = dict(os.environ)
    if not _find_system_java():
        environment["JAVA_HOME"] = str(find_java().parent.parent)
        environment["MAVEN_OPTS"] = f"{_export_ca_truststore(directory)} {environment.get('MAVEN_OPTS', '')}"
    maven_path = shutil.which("mvn") or install_conda_package("Maven", "maven") / "bin/mvn"
    completed_process = subprocess.run(
        [maven_path, "--batch-mode", "--no-transfer-progress", "dependency:copy-dependencies", "-DoutputDirectory=."],
        cwd=directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if completed_process.returncode != 0:
        print(completed_process.stdout, file=sys.stderr)
        raise CommandError(f"Maven could not download {pom_path.stem}; its output is above")


def _export_ca_truststore(directory: Path) -> str:
    """Write the CA certificates that Python trusts into `directory`. Return the options for a JVM that runs there.

    A downloaded JDK has its own truststore, which lacks the system's additions, such as a corporate proxy's CA.
    """
    der_certificates = ssl.create_default_context().get_ca_certs(binary_form=True)
    if not der_certificates:
        return ""
    with warnings.catch_warnings(action="ignore"):  # Some old root certificates have a non-positive serial number.
        certificates = [pkcs12.PKCS12Certificate(x509.load_der_x509_certificate(der), None) for der in der_certificates]
    encryption = BestAvailableEncryption(_TRUSTSTORE_PASSWORD.encode())
    (directory / _TRUSTSTORE_FILE_NAME).write_bytes(pkcs12.serialize_java_truststore(certificates, encryption))
    return (
        f"-Djavax.net.ssl.trustStore={_TRUSTSTORE_FILE_NAME} -Djavax.net.ssl.trustStorePassword={_TRUSTSTORE_PASSWORD}"
    )


def _download_conda_package(display_name: str, spec: str, prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise CommandError(
            f"{display_name} is not installed: install it, or install this package's `stack` extra to download it"
        ) from None

    async def solve_and_install() -> None:
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=prefix.parent / "packages", show_progress=False)

    asyncio.run(solve_and_install())


def _get_or_download(name: str, cache_key: str, download: Callable[[Path], None]) -> Path:
    """Return the cached directory for `name` and `cache_key`. On a cache miss, `download` creates it."""
    key_digest = hashlib.sha256(cache_key.encode()).hexdigest()[:8]
    directory = _get_cache_directory() / f"{name}-{key_digest}"
    completion_marker = directory / ".complete"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not completion_marker.exists():
            print(f"Downloading {name} into {directory} (first run only)…", file=sys.stderr)
            shutil.rmtree(directory, ignore_errors=True)  # An interrupted download leaves files.
            download(directory)
            completion_marker.touch()
    return directory


def _get_cache_directory() -> Path:
    if os.geteuid() == 0:
        return Path("/var/cache/user-activity")  # PostgreSQL then runs as `nobody`, who cannot read root's home.
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "user-activity"


def _get_major_version(executable_path: str | Path) -> int:
    """Return the first number in the output of `--version`, or 0 if there is none."""
    completed_process = subprocess.run([executable_path, "--version"], capture_output=True, text=True)
    match = re.search(r"\d+", completed_process.stdout)
    return int(match[0]) if match else 0
