# Each `runbook_url` is relative to the repository's root.
groups:
  - name: user-activity
    rules:
      - alert: UserActivityConsumerLag
        expr: max(user_activity_signin_lag_seconds) > 60
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Sign-ins are over a minute behind
          runbook_url: docs/runbook.md#useractivityconsumerlag

      - alert: UserActivityDeadLetters
        # The second line catches a process that counted it before its first scrape.
        expr: |-
          sum(increase(user_activity_signin_dlq_total[15m])) > 0
          or sum(user_activity_signin_dlq_total unless user_activity_signin_dlq_total offset 15m) > 0
        labels: {severity: ticket}
        annotations:
          summary: A sign-in became a dead letter
          runbook_url: docs/runbook.md#useractivitydeadletters

      - alert: UserActivityOffsetsLost
        # The second line catches a process that counted it before its first scrape.
        expr: |-
          sum(increase(user_activity_signin_offset_resets_total[15m])) > 0
          or sum(user_activity_signin_offset_resets_total unless user_activity_signin_offset_resets_total offset 15m) > 0
        labels: {severity: page}
        annotations:
          summary: Kafka dropped sign-ins before the consumer read them
          runbook_url: docs/runbook.md#useractivityoffsetslost

      - alert: UserActivityOffsetsRewound
        # The second line catches a process that counted it before its first scrape.
        expr: |-
          sum(increase(user_activity_signin_rewinds_total[15m])) > 0
          or sum(user_activity_signin_rewinds_total unless user_activity_signin_rewinds_total offset 15m) > 0
        labels: {severity: ticket}
        annotations:
          summary: The database lost commits, and the consumer rewound
          runbook_url: docs/runbook.md#useractivityoffsetsrewound

      - alert: UserActivityNoCorrelationSpike
        # A burst, also before a process's first scrape; or a fifth of the sign-ins, not counting dead letters.
        expr: |-
          sum(increase(user_activity_signin_no_correlation_total[15m])) > 250
          or sum(user_activity_signin_no_correlation_total unless user_activity_signin_no_correlation_total offset 15m) > 250
          or (
            sum(increase(user_activity_signin_no_correlation_total[15m])) > 20
            and sum(increase(user_activity_signin_no_correlation_total[15m]))
              / sum(increase(user_activity_signin_outcomes_total{outcome!="failed"}[15m])) > 0.2
          )
        labels: {severity: ticket}
        annotations:
          summary: Many sign-ins have no AnonymousId
          runbook_url: docs/runbook.md#useractivitynocorrelationspike

      - alert: UserActivityOtherEventSpike
        # The second line catches a process that counted them before its first scrape.
        expr: |-
          sum(increase(user_activity_signin_outcomes_total{outcome="skipped-other-event"}[15m])) > 250
          or sum(
            user_activity_signin_outcomes_total{outcome="skipped-other-event"}
            unless user_activity_signin_outcomes_total offset 15m
          ) > 250
        labels: {severity: ticket}
        annotations:
          summary: Many records on the sign-in topic have another event type
          runbook_url: docs/runbook.md#useractivityothereventspike

      - alert: UserActivityStaleSpike
        expr: |-
          sum(increase(user_activity_signin_stale_total[5m])) / sum(increase(user_activity_signin_outcomes_total[5m])) > 0.2
          and sum(increase(user_activity_signin_stale_total[5m])) > 20
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Over a fifth of sign-ins are stale
          runbook_url: docs/runbook.md#useractivitystalespike

      - alert: UserActivityLookupsSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(user_activity_session_link_lookup_duration_seconds_bucket[5m]))) > 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Lookups take over 1 s at p95
          runbook_url: docs/runbook.md#useractivitylookupsslow

      - alert: UserActivityLookupsFailing
        expr: |-
          sum(rate(user_activity_session_link_lookup_total{result=~"unavailable|internal"}[5m]))
          / sum(rate(user_activity_session_link_lookup_total[5m])) > 0.05
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Over 5% of lookups fail
          runbook_url: docs/runbook.md#useractivitylookupsfailing

      - alert: UserActivityOutboxOld
        expr: max(user_activity_outbox_oldest_age_seconds) > 60
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Events have waited over a minute for Kafka
          runbook_url: docs/runbook.md#useractivityoutboxold

      - alert: UserActivityOutboxParked
        expr: max(user_activity_outbox_parked) > 0
        labels: {severity: ticket}
        annotations:
          summary: Kafka will never accept some outbox rows
          runbook_url: docs/runbook.md#useractivityoutboxparked

      - alert: UserActivityProcessDown
        expr: |-
          up{job=~"user-activity-.+"} == 0
          or absent(up{job="user-activity-consumer"})
          or absent(up{job="user-activity-relay"})
          or absent(up{job="user-activity-api"})
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A process does not respond
          runbook_url: docs/runbook.md#useractivityprocessdown

      - alert: UserActivityProcessUnready
        expr: user_activity_ready == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: A process has been unready for 5 minutes
          runbook_url: docs/runbook.md#useractivityprocessunready
