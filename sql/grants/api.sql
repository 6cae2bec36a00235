-- Privileges of the API. Run this as an administrator after `user-activity migrate`; it is idempotent.
DO $$ BEGIN CREATE ROLE user_activity_api; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$;

GRANT USAGE ON SCHEMA user_activity TO user_activity_api;
GRANT SELECT ON user_activity.alembic_version TO user_activity_api;
GRANT SELECT (id, anonymous_id, user_id, linked_at, last_sign_in_at) ON user_activity.sessions TO user_activity_api;
GRANT SELECT (anonymous_id, user_id, signed_in_at, was_latest) ON user_activity.skipped_sign_ins TO user_activity_api;
GRANT SELECT (applied_through) ON user_activity.consumer_offsets TO user_activity_api;
