groups:
  - name: callmesh
    rules:
      - alert: CallmeshServiceDown
        # A dead worker exports nothing, so this remembers for a day which services there were.
        expr: >-
          group by (service) (max_over_time(callmesh_ready[1d]))
          unless max by (service) (callmesh_ready) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.service }} is serving. Run `callmesh doctor`."

      - alert: CallmeshWorkerKeepsRestarting
        expr: max by (service) (callmesh_fresh_starts >= 3 and changes(callmesh_fresh_starts[5m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.service }} keeps starting afresh. Its log has the cause."

      - alert: CallmeshWorkerKeepsRecovering
        expr: max by (service) (increase(callmesh_recoveries_total[10m])) >= 5
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.service }} keeps losing Kafka. Its log has the cause."

      - alert: CallmeshDeadLetters
        expr: sum by (service) (increase(callmesh_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} wrote dead letters. Run `callmesh dlq summary`."

      - alert: CallmeshRunsFailing
        expr: >-
          sum by (capability) (rate(callmesh_runs_total{outcome="failed"}[10m]))
          / sum by (capability) (rate(callmesh_runs_total[10m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the runs of {{ $labels.capability }} fail."

      - alert: CallmeshRunsHeld
        expr: sum by (capability) (callmesh_open_runs{state="held"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Runs of {{ $labels.capability }} are held. Run `callmesh runs list --status held`."

      - alert: CallmeshRunsParked
        expr: sum by (capability) (callmesh_open_runs{state="parked"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Runs of {{ $labels.capability }} do not fit the deployed code."

      - alert: CallmeshBreakerOpen
        expr: max by (capability) (callmesh_breaker_open) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The breaker of {{ $labels.capability }} is open."

      - alert: CallmeshWorkWaitsTooLong
        expr: max by (capability) (callmesh_oldest_pending_age_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A call to {{ $labels.capability }} has been open for over 15 minutes."

      - alert: CallmeshCapabilityFull
        expr: max by (capability, waits_for) (callmesh_capability_full) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.capability }} is full, and its work waits for {{ $labels.waits_for }}.
            Run `callmesh doctor`.

      - alert: CallmeshBacklog
        expr: >-
          sum by (service) (rate(callmesh_topic_wait_seconds_sum[5m]))
          / sum by (service) (rate(callmesh_topic_wait_seconds_count[5m])) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "New work for {{ $labels.service }} waits over a minute in Kafka. Add workers."

      - alert: CallmeshCommitsSlow
        # Kafka aborts a transaction at 6 s.
        expr: >-
          histogram_quantile(0.99,
          sum by (service, le) (rate(callmesh_commit_duration_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Commits of {{ $labels.service }} are slow. Look at the brokers."
