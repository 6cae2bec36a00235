"""A relay inside the test's process, so that a test can run it one batch at a time and inspect its requests."""

from contextlib import closing, contextmanager

from relay.brokers import BrokerConnections
from relay.main import Relay
from relay.publisher import Publisher
from relay.records import Compression
from runtime.kafka.settings import KafkaSettings
from scripts.stack.child import wait_until
from sql.database import Database


class RecordingBrokerConnections(BrokerConnections):
    """Real connections. `awaited_node_ids` has each broker for whose response the relay has blocked."""

    def __init__(self, settings):
        super().__init__(settings)
        self.awaited_node_ids = set()
        self._node_ids_by_request = {}

    def send_request(self, node_id, request):
        future = super().send_request(node_id, request)
        self._node_ids_by_request[future] = node_id
        return future

    def wait_for_event(self, requests, *arguments):
        self.awaited_node_ids.update(self._node_ids_by_request[request] for request in requests)
        super().wait_for_event(requests, *arguments)


class InProcessRelay(Relay):
    def __init__(self, database, brokers, topic_prefix):
        super().__init__(database, Publisher(brokers, topic_prefix, Compression.NONE))
        self.brokers = brokers

    def run_until(self, description, condition):
        def run_and_check():
            self.run_once()
            return condition()

        wait_until(description, run_and_check)

    def drain_topic(self, db, topic):
        self.run_until(f"topic {topic} to be published", lambda: not db.count_rows("outbox WHERE topic = %s", topic))


@contextmanager
def open_relay(db, kafka_client):
    settings = KafkaSettings(kafka_bootstrap_servers=kafka_client.bootstrap_servers)
    with (
        closing(RecordingBrokerConnections(settings)) as brokers,
        closing(Database(db.get_role_url("relay"), "relay")) as database,
    ):
        yield InProcessRelay(database, brokers, kafka_client.prefix)
