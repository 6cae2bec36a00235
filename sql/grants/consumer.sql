-- Privileges of the consumer. Run this as an administrator after `user-activity migrate`; it is idempotent.
DO $$ BEGIN CREATE ROLE user_activity_consumer; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$;

GRANT USAGE ON SCHEMA user_activity TO user_activity_consumer;
GRANT SELECT ON user_activity.alembic_version TO user_activity_consumer;
GRANT SELECT, INSERT ON user_activity.sessions TO user_activity_consumer;
GRANT UPDATE (user_id, linked_at, last_sign_in_at, link_message_id, status, ended_at, duration)
    ON user_activity.sessions TO user_activity_consumer;
GRANT SELECT, UPDATE (status, ended_at, duration) ON user_activity.property_object_views TO user_activity_consumer;
GRANT INSERT (topic, key, payload, headers) ON user_activity.outbox TO user_activity_consumer;
-- UPDATE is granted only because FOR UPDATE requires it.
GRANT SELECT, INSERT, DELETE, UPDATE (created_at) ON user_activity.idempotency_keys TO user_activity_consumer;
GRANT SELECT, INSERT, UPDATE, DELETE ON user_activity.skipped_sign_ins TO user_activity_consumer;
GRANT SELECT, DELETE, UPDATE (signed_out_at) ON user_activity.sign_outs TO user_activity_consumer;
GRANT SELECT ON user_activity.erased_users TO user_activity_consumer;
GRANT SELECT, INSERT, UPDATE, DELETE ON user_activity.consumer_offsets TO user_activity_consumer;
