# Prometheus alert rules. They expect one scrape job for each deployment, with a name that starts
# with "outbox". Every server reports the whole deployment, hence `max by (job)` and never `sum`
# over instances. docs/guides/operations.md says what to do about each.
groups:
  - name: outbox
    rules:
      - alert: OutboxNotScraped
        expr: max by (job) (up{job=~"outbox.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No `outbox serve` answers /metrics, so no other alert can fire.

      - alert: OutboxUnhealthy
        expr: max by (job, check) (outbox_health) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.check }} check of /healthz fails. Run `outbox doctor`."

      - alert: OutboxNoWorker
        expr: max by (job) (outbox_workers) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is alive. Events wait in MongoDB.

      - alert: OutboxPartitionWithoutPoller
        expr: max by (job) (outbox_partitions_without_poller) > 0 and max by (job) (outbox_leader) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A partition has no poller, so the events of its tenants wait.

      - alert: OutboxWorkerHasProblem
        expr: max by (job) (outbox_workers_with_problem) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker lacks a secret key or a handler. `outbox status` names it.

      - alert: OutboxWorkerSilent
        expr: max by (job) (outbox_silent_workers) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker was killed or has lost MongoDB. `outbox status` names it.

      - alert: OutboxWorkersDisagree
        expr: max by (job) (outbox_worker_disagreements) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The workers differ in their release or settings. `outbox status` says how.

      - alert: OutboxEndpointUnsupported
        expr: max by (job) (outbox_unsupported_endpoints) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Workers cannot serve an endpoint. `outbox status` names it.

      - alert: OutboxEndpointRefusing
        expr: max by (job) (outbox_endpoints{health="refusing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A receiver declines every event. See `outbox endpoint list`.

      - alert: OutboxRoutingLate
        expr: max by (job) (outbox_next_event_age_seconds) > 120
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The next event to be routed has waited {{ $value | humanizeDuration }}."

      - alert: OutboxDeliveriesLate
        expr: max by (job) (outbox_oldest_due_age_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The oldest due delivery has waited {{ $value | humanizeDuration }}."

      - alert: OutboxRecoveryStopped
        expr: min by (job) (outbox_last_run_age_seconds{task="recover"}) > 300
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Recovery does not run, so the work of a crashed worker would stay claimed.

      - alert: OutboxAttemptsFailing
        expr: |
          sum by (job) (max by (job, outcome) (rate(outbox_attempts_total{outcome!="succeeded"}[10m])))
            / sum by (job) (max by (job, outcome) (rate(outbox_attempts_total[10m]))) > 0.25
          and sum by (job) (max by (job, outcome) (increase(outbox_attempts_total[10m]))) > 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts fail. See `outbox endpoint list`."

      - alert: OutboxDeliveriesFailed
        expr: max by (job) (outbox_deliveries{state="failed"} - min_over_time(outbox_deliveries{state="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Deliveries have failed for good. See `outbox events --status FAILED`.

      - alert: OutboxDeadLetters
        expr: max by (job) (outbox_dead_letters) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Failed events that wait to be replayed or discarded: {{ $value }}."

      - alert: OutboxPausedBacklog
        expr: max by (job) (outbox_deliveries{state="held"}) > 0 and max by (job) (outbox_endpoints{health="paused"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "An endpoint is paused, and {{ $value }} deliveries are held. See `outbox endpoint list`."

      - alert: OutboxEndpointDisabled
        expr: max by (job) (outbox_endpoints{health="disabled"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "Disabled endpoints: {{ $value }}. Their deliveries are held."

      - alert: OutboxEventsNotRouted
        expr: max by (job, outcome) (increase(outbox_events_total{outcome=~"unrouted|malformed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Events were {{ $labels.outcome }}, and went to no endpoint."

      - alert: OutboxBrokerRefuses
        expr: max by (job) (increase(outbox_publish_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The leader keeps failing to publish delivery tasks to the broker.

      - alert: OutboxClaimsKeepExpiring
        expr: max by (job) (increase(outbox_recovery_total{result=~"republished|reset"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Recovery keeps finding stale claims. Workers crash, or the broker loses tasks.

      - alert: OutboxLeaderUnstable
        expr: max by (job) (increase(outbox_takeovers_total{lease="poll"}[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: The poll's lease keeps changing hands without being released.
