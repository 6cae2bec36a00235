# promtool test rules alerts.test.yaml
# Each series is healthy for 20 minutes, and then is not.
rule_files: [alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - {series: 'user_activity_signin_lag_seconds', values: '2x19 70+60x20'}
    alert_rule_test:
      - {alertname: UserActivityConsumerLag, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityConsumerLag
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Sign-ins are over a minute behind
              runbook_url: docs/runbook.md#useractivityconsumerlag

  - interval: 1m
    input_series:
      - {series: 'user_activity_signin_dlq_total', values: '0x25 1x20'}
    alert_rule_test:
      - {alertname: UserActivityDeadLetters, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityDeadLetters
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: A sign-in became a dead letter
              runbook_url: docs/runbook.md#useractivitydeadletters

  - interval: 1m
    input_series:
      - {series: 'user_activity_signin_offset_resets_total', values: '_x25 1x20'}
    alert_rule_test:
      - {alertname: UserActivityOffsetsLost, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityOffsetsLost
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Kafka dropped sign-ins before the consumer read them
              runbook_url: docs/runbook.md#useractivityoffsetslost

  - interval: 1m
    input_series:
      - {series: 'user_activity_signin_outcomes_total', values: '0+100x40'}
      - {series: 'user_activity_signin_no_correlation_total', values: '0+10x19 200+50x20'}
    alert_rule_test:
      - {alertname: UserActivityNoCorrelationSpike, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityNoCorrelationSpike
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Many sign-ins have no AnonymousId
              runbook_url: docs/runbook.md#useractivitynocorrelationspike

  - interval: 1m
    input_series:
      - {series: 'user_activity_signin_outcomes_total', values: '0+100x40'}
      - {series: 'user_activity_signin_stale_total', values: '0+10x19 200+50x20'}
    alert_rule_test:
      - {alertname: UserActivityStaleSpike, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityStaleSpike
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Over a fifth of sign-ins are stale
              runbook_url: docs/runbook.md#useractivitystalespike

  - interval: 1m
    input_series:
      - {series: 'user_activity_session_link_lookup_duration_seconds_bucket{le="1.0"}', values: '0+100x19 2000+50x20'}
      - {series: 'user_activity_session_link_lookup_duration_seconds_bucket{le="2.5"}', values: '0+100x40'}
      - {series: 'user_activity_session_link_lookup_duration_seconds_bucket{le="+Inf"}', values: '0+100x40'}
    alert_rule_test:
      - {alertname: UserActivityLookupsSlow, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityLookupsSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Lookups take over 1 s at p95
              runbook_url: docs/runbook.md#useractivitylookupsslow

  - interval: 1m
    input_series:
      - {series: 'user_activity_session_link_lookup_total{result="linked"}', values: '0+100x40'}
      - {series: 'user_activity_session_link_lookup_total{result="unavailable"}', values: '0+1x19 20+50x20'}
    alert_rule_test:
      - {alertname: UserActivityLookupsFailing, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityLookupsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Over 5% of lookups fail
              runbook_url: docs/runbook.md#useractivitylookupsfailing

  - interval: 1m
    input_series:
      - {series: 'user_activity_outbox_oldest_age_seconds', values: '1x19 70+60x20'}
    alert_rule_test:
      - {alertname: UserActivityOutboxOld, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityOutboxOld
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Events have waited over a minute for Kafka
              runbook_url: docs/runbook.md#useractivityoutboxold

  - interval: 1m
    input_series:
      - {series: 'user_activity_outbox_parked', values: '0x19 1x20'}
    alert_rule_test:
      - {alertname: UserActivityOutboxParked, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityOutboxParked
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Kafka will never accept some outbox rows
              runbook_url: docs/runbook.md#useractivityoutboxparked

  - interval: 1m
    input_series:
      - {series: 'up{job="user-activity-consumer"}', values: '1x40'}
      - {series: 'up{job="user-activity-relay"}', values: '1x19 0x20'}
      - {series: 'up{job="user-activity-api"}', values: '1x19 stale'}
    alert_rule_test:
      - {alertname: UserActivityProcessDown, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityProcessDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page, job: user-activity-relay}
            exp_annotations:
              summary: A process does not respond
              runbook_url: docs/runbook.md#useractivityprocessdown
          - exp_labels: {severity: page, job: user-activity-api}
            exp_annotations:
              summary: A process does not respond
              runbook_url: docs/runbook.md#useractivityprocessdown

  - interval: 1m
    input_series:
      - {series: 'user_activity_signin_rewinds_total', values: '0x25 6x20'}
    alert_rule_test:
      - {alertname: UserActivityOffsetsRewound, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityOffsetsRewound
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: The database lost commits, and the consumer rewound
              runbook_url: docs/runbook.md#useractivityoffsetsrewound

  # One burst of 500, beside 2,000 dead letters and heavy traffic.
  - interval: 1m
    input_series:
      - {series: 'user_activity_signin_outcomes_total{outcome="linked"}', values: '0+10000x40'}
      - {series: 'user_activity_signin_outcomes_total{outcome="failed"}', values: '0x25 2000x20'}
      - {series: 'user_activity_signin_no_correlation_total', values: '0x25 500x20'}
    alert_rule_test:
      - {alertname: UserActivityNoCorrelationSpike, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityNoCorrelationSpike
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Many sign-ins have no AnonymousId
              runbook_url: docs/runbook.md#useractivitynocorrelationspike

  - interval: 1m
    input_series:
      - {series: 'user_activity_signin_outcomes_total{outcome="linked"}', values: '0+10000x40'}
      - {series: 'user_activity_signin_outcomes_total{outcome="failed"}', values: '0x25 2000x20'}
      - {series: 'user_activity_signin_outcomes_total{outcome="skipped-other-event"}', values: '0x25 500x20'}
    alert_rule_test:
      - {alertname: UserActivityOtherEventSpike, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityOtherEventSpike
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Many records on the sign-in topic have another event type
              runbook_url: docs/runbook.md#useractivityothereventspike

  - interval: 1m
    input_series:
      - {series: 'user_activity_ready{job="user-activity-relay"}', values: '1x14 0x2 1x4 0x20'}
    alert_rule_test:
      - {alertname: UserActivityProcessUnready, eval_time: 19m, exp_alerts: []}
      - alertname: UserActivityProcessUnready
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page, job: user-activity-relay}
            exp_annotations:
              summary: A process has been unready for 5 minutes
              runbook_url: docs/runbook.md#useractivityprocessunready
