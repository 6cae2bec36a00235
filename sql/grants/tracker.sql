-- Privileges of the tracker. Run this as an administrator after `user-activity migrate`; it is idempotent.
DO $$ BEGIN CREATE ROLE user_activity_tracker; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$;

GRANT USAGE ON SCHEMA user_activity TO user_activity_tracker;
GRANT SELECT ON user_activity.alembic_version TO user_activity_tracker;
GRANT SELECT, INSERT ON user_activity.sessions TO user_activity_tracker;
GRANT UPDATE (user_id, linked_at, last_sign_in_at, link_message_id, status, ended_at, duration)
    ON user_activity.sessions TO user_activity_tracker;
GRANT SELECT, UPDATE (status, ended_at, duration) ON user_activity.property_object_views TO user_activity_tracker;
GRANT INSERT (topic, key, payload, headers) ON user_activity.outbox TO user_activity_tracker;
GRANT UPDATE (last_activity_at) ON user_activity.sessions TO user_activity_tracker;
GRANT INSERT, UPDATE (last_activity_at) ON user_activity.property_object_views TO user_activity_tracker;
GRANT SELECT ON user_activity.skipped_sign_ins, user_activity.erased_users TO user_activity_tracker;
GRANT SELECT, INSERT, UPDATE (signed_out_at) ON user_activity.sign_outs TO user_activity_tracker;
