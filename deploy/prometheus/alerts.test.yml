# Run with `promtool test rules alerts.test.yml`.
# In each test the alert is quiet at minute 14, the trouble starts at 15, and it fires at 30.
rule_files:
  - alerts.yml

evaluation_interval: 1m

tests:
  - name: "Absent: the last target is removed"
    interval: 1m
    input_series:
      - series: 'up{job="postrider", instance="a"}'
        values: 1x14 stale
    alert_rule_test:
      - { alertname: PostriderAbsent, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderAbsent
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, job: postrider }
            exp_annotations:
              summary: "Prometheus has no relay to scrape."
              runbook: docs/alerts.md#postriderabsent

  - name: "Unreachable: one of two relays stops answering"
    interval: 1m
    input_series:
      - series: 'up{job="postrider", instance="a"}'
        values: 1x14 0x25
      - series: 'up{job="postrider", instance="b"}'
        values: 1x40
    alert_rule_test:
      - { alertname: PostriderUnreachable, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderUnreachable
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: postrider, instance: a }
            exp_annotations:
              summary: "Relay a is not answering."
              runbook: docs/alerts.md#postriderunreachable

  - name: "NoLeader: a standby takes over, and later loses the slot too"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_state{job="postrider", instance="a", state="streaming"}'
        values: 1x4 0x35
      - series: 'postrider_state{job="postrider", instance="b", state="streaming"}'
        values: 0x5 1x8 0x25
      - series: 'postrider_state{job="postrider", instance="b", state="standby"}'
        values: 1x5 0x8 1x25
    alert_rule_test:
      - { alertname: PostriderNoLeader, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderNoLeader
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop has no relay that is sending."
              runbook: docs/alerts.md#postridernoleader

  - name: "NoLeader: every relay of the slot is gone"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x14 stale
      - series: 'postrider_state{job="postrider", instance="a", state="streaming"}'
        values: 1x14 stale
    alert_rule_test:
      - { alertname: PostriderNoLeader, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderNoLeader
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop has no relay that is sending."
              runbook: docs/alerts.md#postridernoleader

  - name: "Halted: both relays halt, and page once"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_state{job="postrider", instance="a", state="halted"}'
        values: 0x14 1x25
      - series: 'postrider_state{job="postrider", instance="b", state="halted"}'
        values: 0x14 1x25
    alert_rule_test:
      - { alertname: PostriderHalted, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderHalted
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop is halted until a person acts."
              runbook: docs/alerts.md#postriderhalted

  - name: "Blocked: a short block passes, and a long one pages"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_state{job="postrider", instance="a", state="blocked"}'
        values: 0x10 1x2 0 1x25
      - series: 'postrider_state{job="postrider", instance="b", state="blocked"}'
        values: 0x40
    alert_rule_test:
      - { alertname: PostriderBlocked, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderBlocked
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop is blocked."
              runbook: docs/alerts.md#postriderblocked

  - name: "Reconnecting: a short outage passes, and a long one warns"
    interval: 1m
    input_series:
      - series: 'postrider_state{job="postrider", instance="a", state="reconnecting"}'
        values: 0x10 1x2 0 1x25
      - series: 'postrider_state{job="postrider", instance="a", state="starting"}'
        values: 0x40
    alert_rule_test:
      - { alertname: PostriderReconnecting, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderReconnecting
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: postrider, instance: a }
            exp_annotations:
              summary: "Relay a can't reach Postgres or RabbitMQ."
              runbook: docs/alerts.md#postriderreconnecting

  - name: "EventsLate: the leader falls behind"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_oldest_unsettled_seconds{job="postrider", instance="a"}'
        values: 30x14 90x25
      - series: 'postrider_oldest_unsettled_seconds{job="postrider", instance="b"}'
        values: 0x40
    alert_rule_test:
      - { alertname: PostriderEventsLate, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderEventsLate
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop is more than a minute behind."
              runbook: docs/alerts.md#postridereventslate

  - name: "ScheduledOverdue: due events stay where they are"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_scheduled_overdue_seconds{job="postrider", instance="a"}'
        values: 1x14 90x25
    alert_rule_test:
      - { alertname: PostriderScheduledOverdue, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderScheduledOverdue
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders }
            exp_annotations:
              summary: "Scheduled events of slot orders of shop are more than a minute overdue."
              runbook: docs/alerts.md#postriderscheduledoverdue

  - name: "SlotLag: two relays' reports are not added up"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_slot_lag_bytes{job="postrider", instance="a"}'
        values: 805306368x14 2147483648x25
      - series: 'postrider_slot_lag_bytes{job="postrider", instance="b"}'
        values: 805306368x14 2147483648x25
    alert_rule_test:
      - { alertname: PostriderSlotLag, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderSlotLag
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop is 2GiB of WAL behind."
              runbook: docs/alerts.md#postriderslotlag

  - name: "WalHeadroomLow: the slot nears its limit"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_wal_headroom_bytes{job="postrider", instance="a"}'
        values: 9663676416x14 1073741824x25
      - series: 'postrider_wal_headroom_bytes{job="postrider", instance="b"}'
        values: 9663676416x14 1073741824x25
      - series: 'postrider_retained_wal_bytes{job="postrider", instance="a"}'
        values: 1073741824x14 9663676416x25
      - series: 'postrider_retained_wal_bytes{job="postrider", instance="b"}'
        values: 1073741824x14 9663676416x25
    alert_rule_test:
      - { alertname: PostriderWalHeadroomLow, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderWalHeadroomLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop is lost, or near its WAL limit."
              runbook: docs/alerts.md#postriderwalheadroomlow

  - name: "WalHeadroomLow: no limit is quiet, and a lost slot pages"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_wal_headroom_bytes{job="postrider", instance="a"}'
        values: Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf 0x25
      - series: 'postrider_wal_headroom_bytes{job="postrider", instance="b"}'
        values: Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf 0x25
      - series: 'postrider_retained_wal_bytes{job="postrider", instance="a"}'
        values: 1073741824x14 0x25
      - series: 'postrider_retained_wal_bytes{job="postrider", instance="b"}'
        values: 1073741824x14 0x25
    alert_rule_test:
      - { alertname: PostriderWalHeadroomLow, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderWalHeadroomLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop is lost, or near its WAL limit."
              runbook: docs/alerts.md#postriderwalheadroomlow

  - name: "WalRetained: much WAL is kept, first with a limit and then without"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_wal_headroom_bytes{job="postrider", instance="a"}'
        values: 96636764160x14 Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf
      - series: 'postrider_wal_headroom_bytes{job="postrider", instance="b"}'
        values: 96636764160x14 Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf
      - series: 'postrider_retained_wal_bytes{job="postrider", instance="a"}'
        values: 12884901888x40
      - series: 'postrider_retained_wal_bytes{job="postrider", instance="b"}'
        values: 12884901888x40
    alert_rule_test:
      - { alertname: PostriderWalRetained, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderWalRetained
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop keeps 12GiB of WAL, with no limit."
              runbook: docs/alerts.md#postriderwalretained

  - name: "NotMeasuring: the lag turns to NaN"
    interval: 1m
    input_series:
      - series: 'postrider_slot_lag_bytes{job="postrider", instance="a"}'
        values: 0x14 NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
    alert_rule_test:
      - { alertname: PostriderNotMeasuring, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderNotMeasuring
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: postrider, instance: a }
            exp_annotations:
              summary: "Relay a can't measure its slot."
              runbook: docs/alerts.md#postridernotmeasuring

  - name: "DeadLetters: one relay that can't measure does not hide the other's count"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_dead_letters{job="postrider", instance="a", state="dead"}'
        values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
      - series: 'postrider_dead_letters{job="postrider", instance="b", state="dead"}'
        values: 0x14 3x25
      - series: 'postrider_dead_letters{job="postrider", instance="b", state="retrying"}'
        values: 5x40
    alert_rule_test:
      - { alertname: PostriderDeadLetters, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderDeadLetters
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop has 3 dead letters."
              runbook: docs/alerts.md#postriderdeadletters

  - name: "ConsumerBacklog: two relays' reports are not added up"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_queue_messages{job="postrider", instance="a", queue="billing", role="main"}'
        values: 6000x14 20000x25
      - series: 'postrider_queue_messages{job="postrider", instance="b", queue="billing", role="main"}'
        values: 6000x14 20000x25
      - series: 'postrider_queue_messages{job="postrider", instance="a", queue="history", role="stream"}'
        values: 900000x40
    alert_rule_test:
      - { alertname: PostriderConsumerBacklog, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderConsumerBacklog
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders, queue: billing }
            exp_annotations:
              summary: "Queue billing has 20000 messages waiting."
              runbook: docs/alerts.md#postriderconsumerbacklog

  - name: "QueueWithoutConsumer: a dead-letter queue needs no consumer"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_queue_consumers{job="postrider", instance="a", queue="billing", role="main"}'
        values: 2x14 0x25
      - series: 'postrider_queue_consumers{job="postrider", instance="b", queue="billing", role="main"}'
        values: 2x14 0x25
      - series: 'postrider_queue_consumers{job="postrider", instance="a", queue="billing.dlq", role="dead_letter"}'
        values: 0x40
      - series: 'postrider_queue_consumers{job="postrider", instance="b", queue="billing.dlq", role="dead_letter"}'
        values: 0x40
    alert_rule_test:
      - { alertname: PostriderQueueWithoutConsumer, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderQueueWithoutConsumer
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders, queue: billing }
            exp_annotations:
              summary: "Queue billing has no consumer."
              runbook: docs/alerts.md#postriderqueuewithoutconsumer

  - name: "ConsumerRejects: only a dead-letter queue counts"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_queue_messages{job="postrider", instance="a", queue="billing.dlq", role="dead_letter"}'
        values: 0x14 4x25
      - series: 'postrider_queue_messages{job="postrider", instance="b", queue="billing.dlq", role="dead_letter"}'
        values: 0x14 4x25
      - series: 'postrider_queue_messages{job="postrider", instance="a", queue="billing", role="main"}'
        values: 9x40
      - series: 'postrider_queue_messages{job="postrider", instance="b", queue="billing", role="main"}'
        values: 9x40
    alert_rule_test:
      - { alertname: PostriderConsumerRejects, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderConsumerRejects
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders, queue: billing.dlq }
            exp_annotations:
              summary: "Queue billing.dlq holds 4 rejected messages."
              runbook: docs/alerts.md#postriderconsumerrejects

  - name: "SpoolOld: one relay that cannot measure hides nothing"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_oldest_spooled_seconds{job="postrider", instance="a"}'
        values: 200x14 400+60x25
      - series: 'postrider_oldest_spooled_seconds{job="postrider", instance="b"}'
        values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
    alert_rule_test:
      - { alertname: PostriderSpoolOld, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderSpoolOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders }
            exp_annotations:
              summary: "Slot orders of shop has spooled events that are over five minutes old."
              runbook: docs/alerts.md#postriderspoolold

  - name: "SpoolNearlyFull: a relay whose spool is turned off does not count"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_spooled_bytes{job="postrider", instance="a"}'
        values: 700x14 900x25
      - series: 'postrider_spool_limit_bytes{job="postrider", instance="a"}'
        values: 1000x40
      - series: 'postrider_spooled_bytes{job="postrider", instance="b"}'
        values: 700x14 900x25
      - series: 'postrider_spool_limit_bytes{job="postrider", instance="b"}'
        values: 0x40
    alert_rule_test:
      - { alertname: PostriderSpoolNearlyFull, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderSpoolNearlyFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders }
            exp_annotations:
              summary: "The spool of slot orders of shop is 90% full."
              runbook: docs/alerts.md#postriderspoolnearlyfull

  - name: "QueueNearlyFull: a slow consumer keeps it just under its limit"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_queue_fill_ratio{job="postrider", instance="a", queue="billing", role="main"}'
        values: 0.5x14 0.97x25
    alert_rule_test:
      - { alertname: PostriderQueueNearlyFull, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderQueueNearlyFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders, queue: billing }
            exp_annotations:
              summary: "Queue billing is at or near the limit at which it refuses messages."
              runbook: docs/alerts.md#postriderqueuenearlyfull

  - name: "QueueNotMeasured: it is quiet while one relay still can"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_queue_messages{job="postrider", instance="a", queue="billing", role="main"}'
        values: 0x14 NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
      - series: 'postrider_queue_messages{job="postrider", instance="b", queue="billing", role="main"}'
        values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
    alert_rule_test:
      - { alertname: PostriderQueueNotMeasured, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderQueueNotMeasured
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders, queue: billing }
            exp_annotations:
              summary: "No relay can measure queue billing. It may be down."
              runbook: docs/alerts.md#postriderqueuenotmeasured

  - name: "ManagementDown: the API stops answering one relay"
    interval: 1m
    input_series:
      - series: 'postrider_management_up{job="postrider", instance="a"}'
        values: 1x14 0x25
      - series: 'postrider_management_up{job="postrider", instance="b"}'
        values: 1x40
    alert_rule_test:
      - { alertname: PostriderManagementDown, eval_time: 14m, exp_alerts: [] }
      - alertname: PostriderManagementDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: postrider, instance: a }
            exp_annotations:
              summary: "Relay a can't use RabbitMQ's management API."
              runbook: docs/alerts.md#postridermanagementdown

  - name: "BrokerDown: the leader loses one of two brokers, whose queues have the same name"
    interval: 1m
    input_series:
      - series: 'postrider_build_info{job="postrider", instance="a", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_build_info{job="postrider", instance="b", database="shop", slot="orders"}'
        values: 1x40
      - series: 'postrider_state{job="postrider", instance="a", state="streaming"}'
        values: 1x14 0x25
      - series: 'postrider_broker_up{job="postrider", instance="a", broker="default"}'
        values: 1x40
      - series: 'postrider_broker_up{job="postrider", instance="a", broker="eu"}'
        values: 1x14 0x25
      - series: 'postrider_broker_up{job="postrider", instance="b", broker="eu"}'
        values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
      - series: 'postrider_queue_consumers{job="postrider", instance="a", broker="default", queue="billing", role="main"}'
        values: 1x14 0x25
      - series: 'postrider_queue_consumers{job="postrider", instance="a", broker="eu", queue="billing", role="main"}'
        values: 1x40
    alert_rule_test:
      - { alertname: PostriderBrokerDown, eval_time: 14m, exp_alerts: [] }
      - { alertname: PostriderNoLeader, eval_time: 30m, exp_alerts: [] }
      - alertname: PostriderBrokerDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, database: shop, slot: orders, broker: eu }
            exp_annotations:
              summary: "Broker eu takes no messages of slot orders of shop."
              runbook: docs/alerts.md#postriderbrokerdown
      - alertname: PostriderQueueWithoutConsumer
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, database: shop, slot: orders, broker: default, queue: billing }
            exp_annotations:
              summary: "Queue billing on default has no consumer."
              runbook: docs/alerts.md#postriderqueuewithoutconsumer
