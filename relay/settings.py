"""The relay's settings."""

from relay.records import Compression
from runtime.settings import Port
from runtime.worker import WorkerSettings


class RelaySettings(WorkerSettings, frozen=True, kw_only=True):
    port: Port = 8082
    kafka_compression: Compression = Compression.NONE
