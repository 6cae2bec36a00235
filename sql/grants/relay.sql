-- Privileges of the relay. Run this as an administrator after `user-activity migrate`; it is idempotent.
DO $$ BEGIN CREATE ROLE user_activity_relay; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$;

GRANT USAGE ON SCHEMA user_activity TO user_activity_relay;
GRANT SELECT ON user_activity.alembic_version TO user_activity_relay;
GRANT SELECT, DELETE, UPDATE (held, error) ON user_activity.outbox TO user_activity_relay;
