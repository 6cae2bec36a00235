-- Privileges of an operator. Run this as an administrator after `user-activity migrate`; it is idempotent.
DO $$ BEGIN CREATE ROLE user_activity_operator; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$;

GRANT USAGE ON SCHEMA user_activity TO user_activity_operator;
GRANT SELECT ON user_activity.alembic_version TO user_activity_operator;
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA user_activity TO user_activity_operator;
-- Lets `status` see how long another role's transaction has been open.
GRANT pg_read_all_stats TO user_activity_operator;
