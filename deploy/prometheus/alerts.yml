# Every relay of a slot, leader or standby, reports the figures that are measured at the servers.
# So the rules take the max (or min) for each database and slot, which postrider_build_info names.
# If two clusters share both names, add a target label that tells them apart to each `by`.
groups:
  - name: postrider
    rules:
      - alert: PostriderAbsent
        expr: absent(up{job="postrider"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus has no relay to scrape."
          runbook: docs/alerts.md#postriderabsent

      - alert: PostriderUnreachable
        expr: up{job="postrider"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Relay {{ $labels.instance }} is not answering."
          runbook: docs/alerts.md#postriderunreachable

      # A slot is remembered for a day, so this also fires when all of its relays are gone.
      # A leader that has lost one of several brokers is `reconnecting`, and still sends to the others.
      - alert: PostriderNoLeader
        expr: |
          max by (database, slot) (last_over_time(postrider_build_info[1d]))
          unless
          max by (database, slot) (
            (postrider_state{state=~"streaming|blocked"} == 1 or postrider_broker_up == 1)
            * on (job, instance) group_left (database, slot) postrider_build_info
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} has no relay that is sending."
          runbook: docs/alerts.md#postridernoleader

      - alert: PostriderHalted
        expr: |
          max by (database, slot) (
            postrider_state{state="halted"}
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} is halted until a person acts."
          runbook: docs/alerts.md#postriderhalted

      - alert: PostriderBlocked
        expr: |
          max by (database, slot) (
            postrider_state{state="blocked"}
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} is blocked."
          runbook: docs/alerts.md#postriderblocked

      - alert: PostriderReconnecting
        expr: max by (job, instance) (postrider_state{state=~"starting|reconnecting"}) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Relay {{ $labels.instance }} can't reach Postgres or RabbitMQ."
          runbook: docs/alerts.md#postriderreconnecting

      # Only a config with several brokers has the label. With one, the three alerts on states say the same.
      - alert: PostriderBrokerDown
        expr: |
          max by (database, slot, broker) (
            postrider_broker_up{broker!=""}
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Broker {{ $labels.broker }} takes no messages of slot {{ $labels.slot }} of {{ $labels.database }}."
          runbook: docs/alerts.md#postriderbrokerdown

      - alert: PostriderEventsLate
        expr: |
          max by (database, slot) (
            postrider_oldest_unsettled_seconds
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} is more than a minute behind."
          runbook: docs/alerts.md#postridereventslate

      - alert: PostriderScheduledOverdue
        expr: |
          max by (database, slot) (
            postrider_scheduled_overdue_seconds
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Scheduled events of slot {{ $labels.slot }} of {{ $labels.database }} are more than a minute overdue."
          runbook: docs/alerts.md#postriderscheduledoverdue

      # A spooled event counts as settled, so PostriderEventsLate and PostriderSlotLag do not see it.
      - alert: PostriderSpoolOld
        expr: |
          max by (database, slot) (
            postrider_oldest_spooled_seconds
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} has spooled events that are over five minutes old."
          runbook: docs/alerts.md#postriderspoolold

      - alert: PostriderSpoolNearlyFull
        expr: |
          max by (database, slot) (
            (postrider_spooled_bytes / (postrider_spool_limit_bytes > 0))
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 0.8
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The spool of slot {{ $labels.slot }} of {{ $labels.database }} is {{ $value | humanizePercentage }} full."
          runbook: docs/alerts.md#postriderspoolnearlyfull

      - alert: PostriderSlotLag
        expr: |
          max by (database, slot) (
            postrider_slot_lag_bytes
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 2^30
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} is {{ $value | humanize1024 }}B of WAL behind."
          runbook: docs/alerts.md#postriderslotlag

      # Without a limit the share is NaN, which is below nothing. A lost slot reports a headroom of 0.
      - alert: PostriderWalHeadroomLow
        expr: |
          min by (database, slot) (
            (postrider_wal_headroom_bytes / (postrider_wal_headroom_bytes + postrider_retained_wal_bytes))
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) < 0.25
          or
          min by (database, slot) (
            postrider_wal_headroom_bytes
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) <= 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} is lost, or near its WAL limit."
          runbook: docs/alerts.md#postriderwalheadroomlow

      # Set the threshold well below the free space on the database's WAL disk.
      - alert: PostriderWalRetained
        expr: |
          max by (database, slot) (
            (postrider_retained_wal_bytes and postrider_wal_headroom_bytes == +Inf)
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 10 * 2^30
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} keeps {{ $value | humanize1024 }}B of WAL, with no limit."
          runbook: docs/alerts.md#postriderwalretained

      # Only NaN differs from itself.
      - alert: PostriderNotMeasuring
        expr: postrider_slot_lag_bytes != postrider_slot_lag_bytes
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Relay {{ $labels.instance }} can't measure its slot."
          runbook: docs/alerts.md#postridernotmeasuring

      - alert: PostriderDeadLetters
        expr: |
          max by (database, slot) (
            postrider_dead_letters{state="dead"}
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.database }} has {{ $value }} dead letters."
          runbook: docs/alerts.md#postriderdeadletters

      - alert: PostriderQueueNearlyFull
        expr: |
          max by (database, slot, broker, queue) (
            postrider_queue_fill_ratio
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) >= 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Queue {{ $labels.queue }}{{ with $labels.broker }} on {{ . }}{{ end }} is at or near the limit at which it refuses messages."
          runbook: docs/alerts.md#postriderqueuenearlyfull

      # NaN is not at least 0.
      - alert: PostriderQueueNotMeasured
        expr: |
          max by (database, slot, broker, queue) (
            (postrider_queue_messages{role="main"} >= bool 0)
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No relay can measure queue {{ $labels.queue }}{{ with $labels.broker }} on {{ . }}{{ end }}. It may be down."
          runbook: docs/alerts.md#postriderqueuenotmeasured

      - alert: PostriderManagementDown
        expr: postrider_management_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Relay {{ $labels.instance }} can't use RabbitMQ's management API{{ with $labels.broker }} on {{ . }}{{ end }}."
          runbook: docs/alerts.md#postridermanagementdown

      - alert: PostriderConsumerBacklog
        expr: |
          max by (database, slot, broker, queue) (
            postrider_queue_messages{role="main"}
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 10000
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Queue {{ $labels.queue }}{{ with $labels.broker }} on {{ . }}{{ end }} has {{ $value }} messages waiting."
          runbook: docs/alerts.md#postriderconsumerbacklog

      - alert: PostriderQueueWithoutConsumer
        expr: |
          max by (database, slot, broker, queue) (
            postrider_queue_consumers{role="main"}
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Queue {{ $labels.queue }}{{ with $labels.broker }} on {{ . }}{{ end }} has no consumer."
          runbook: docs/alerts.md#postriderqueuewithoutconsumer

      - alert: PostriderConsumerRejects
        expr: |
          max by (database, slot, broker, queue) (
            postrider_queue_messages{role="dead_letter"}
            * on (job, instance) group_left (database, slot) postrider_build_info
          ) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Queue {{ $labels.queue }}{{ with $labels.broker }} on {{ . }}{{ end }} holds {{ $value }} rejected messages."
          runbook: docs/alerts.md#postriderconsumerrejects
