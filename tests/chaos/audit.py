"""Compares the link endpoint, the database, the topics and the consumers' logs with the load that a chaos run sent."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import psycopg

from consumer.settings import DEAD_LETTER_TOPIC
from scripts.stack import external_client
from scripts.stack.stack import LocalStack
from tests.chaos.database import connect_to_primary, fetch_values
from tests.chaos.event_audit import audit_events
from tests.chaos.failover import FailoverHistory
from tests.chaos.faults import Replicas
from tests.chaos.guest_sessions import SessionSeeder, count_missing_devices
from tests.chaos.ownership import find_ownership_errors
from tests.chaos.sign_in_audit import audit_sign_ins
from tests.chaos.sign_in_load import SignInLoadGenerator
from tests.chaos.tracker_load import TrackerLoadGenerator

_SELECT_ORPHANED_VIEW_IDS_SQL = """
SELECT views.id FROM property_object_views views JOIN sessions ON sessions.id = views.session_id
WHERE sessions.status = 'Inactive' AND (views.status = 'Active' OR views.ended_at <> sessions.ended_at)
"""
_SELECT_STORED_USERS_SQL = "SELECT user_id FROM sessions WHERE user_id = ANY(%s::uuid[])"


@dataclass(frozen=True, kw_only=True)
class AuditResult:
    """Counts by description."""

    violation_counts: dict[str, int] = field(default_factory=dict)  # All are 0 after a correct run.
    failover_effect_counts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Auditor:
    stack: LocalStack
    replicas_by_service: Mapping[str, Replicas]
    sign_in_load: SignInLoadGenerator
    tracker_load: TrackerLoadGenerator
    seeder: SessionSeeder
    history: FailoverHistory

    def verify_invariants(self) -> AuditResult:
        result = AuditResult()
        with connect_to_primary(self.stack.postgres.url) as connection:
            self._audit_sign_ins(connection, result)
            self._audit_tracker_devices(connection, result)
            self._audit_direct_writes(connection, result)
            self._audit_topics(connection, result)
        return result

    def _audit_sign_ins(self, connection: psycopg.Connection, result: AuditResult) -> None:
        """No failover excuses an error here, because Kafka retains every sign-in."""
        log_paths = [process.log_path for process in self.replicas_by_service["consumer"]]
        counts = audit_sign_ins(connection, self.sign_in_load.sign_in_count, log_paths, self.history)
        errors = find_ownership_errors(
            self.replicas_by_service["api"], self.stack.issue_token(), self.sign_in_load.expected_ownerships
        )
        result.violation_counts.update(
            {
                "sign-ins lost": counts.lost,
                "sign-ins applied twice": counts.applied_twice,
                "devices with a wrong IsOwner": len(errors.is_owner),
                "devices with a wrong IsShared": len(errors.is_shared),
            }
        )
        result.failover_effect_counts["sign-ins applied again after a lost commit"] = counts.redone

    def _audit_tracker_devices(self, connection: psycopg.Connection, result: AuditResult) -> None:
        """Nothing repeats a tracker request, so a device that was active during a lag can have lost its changes."""
        devices = self.tracker_load.devices
        errors = find_ownership_errors(
            self.replicas_by_service["api"],
            self.stack.issue_token(),
            {device.anonymous_id: device.expected_ownership for device in devices},
        )
        wrong_link_ids = errors.is_owner | errors.is_shared
        stored_view_ids = fetch_values(connection, "SELECT id::text FROM property_object_views")
        affected_devices_by_description = {
            "tracker devices with a wrong link": [
                device for device in devices if device.anonymous_id in wrong_link_ids
            ],
            "tracker devices with an unexpected response": [device for device in devices if device.has_wrong_response],
            "tracker views lost": [device for device in devices if device.view_id not in stored_view_ids],
        }
        for description, affected in affected_devices_by_description.items():
            excused_count = sum(self.history.overlaps_lag(device.started_at, device.finished_at) for device in affected)
            result.violation_counts[description] = len(affected) - excused_count
            result.failover_effect_counts[f"{description} during a lag"] = excused_count

    def _audit_direct_writes(self, connection: psycopg.Connection, result: AuditResult) -> None:
        failovers = self.history.failovers
        unreplicated_ids = [anonymous_id for item in failovers for anonymous_id in item.unreplicated_anonymous_ids]
        excused_count = count_missing_devices(connection, unreplicated_ids)
        missing_count = count_missing_devices(connection, self.seeder.idle_anonymous_ids)
        result.violation_counts["seeded sessions lost"] = missing_count - excused_count
        result.failover_effect_counts["seeded sessions lost during a lag"] = excused_count

        restored_users = fetch_values(connection, _SELECT_STORED_USERS_SQL, [item.erased_user_id for item in failovers])
        result.failover_effect_counts["erasures lost during a lag"] = len(restored_users)
        orphaned_view_ids = fetch_values(connection, _SELECT_ORPHANED_VIEW_IDS_SQL)
        result.violation_counts["views not ended with their session"] = len(orphaned_view_ids)

    def _audit_topics(self, connection: psycopg.Connection, result: AuditResult) -> None:
        bootstrap_servers = self.stack.kafka.bootstrap_servers
        counts = audit_events(connection, bootstrap_servers, self.history)
        dead_letters = {record.value() for record in external_client.read_topic(bootstrap_servers, DEAD_LETTER_TOPIC)}
        result.violation_counts.update(
            {
                "changes without an event": counts.missing,
                "events without a change": counts.unexpected,
                "changes with two different events": counts.conflicting,
                "missing or unexpected dead letters": len(dead_letters ^ self.sign_in_load.poison_messages),
            }
        )
        result.failover_effect_counts.update(
            {
                "events whose change was lost and redone under the same MessageId": counts.lost_and_redone,
                "events whose change was lost and not redone": counts.lost_and_not_redone,
            }
        )
