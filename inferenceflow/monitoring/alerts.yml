# Alerts that should page someone. The rules assume a scrape job named `inferenceflow`.
# Every web host reports the same figures, hence each `max` and `min`.
groups:
  - name: inferenceflow
    rules:
      - alert: InferenceFlowDown
        expr: absent(up{job="inferenceflow"} == 1)
        for: 3m
        labels: {severity: page}
        annotations:
          summary: No web process gives metrics.
          description: The web or PostgreSQL is down, or the token is wrong. /readyz tells which.

      - alert: InferenceFlowApiFailing
        expr: max(increase(inferenceflow_server_errors_total[5m])) > 10
        for: 10m
        labels: {severity: page}
        annotations:
          summary: The API keeps answering with status 500.
          description: The web's log has the tracebacks. Look for a full disk.

      - alert: InferenceFlowUpkeepStopped
        expr: min(inferenceflow_planner_age_seconds) > 300 or max by (redis) (inferenceflow_redis_up) == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Beat, the control worker or Redis has stopped.
          description: No batch starts or finishes, and no watchdog ends rented machines.

      - alert: InferenceFlowWorkStalled
        expr: >-
          max by (model) (inferenceflow_backlog_jobs - inferenceflow_backlog_unfunded_jobs) > 0
          unless max by (model) (increase(inferenceflow_requests_total[10m])) > 0
          unless max by (model) (inferenceflow_start_deferred_seconds) > 0
          unless max by (model) (inferenceflow_coming_loads) > 0
        for: 20m
        labels: {severity: page}
        annotations:
          summary: Jobs wait for {{ $labels.model }}, and none of its requests ends.
          description: It has no ready worker, or the dispatcher has stopped. See the admin's front page.

      - alert: InferenceFlowPromiseAtRisk
        expr: max by (model) (inferenceflow_promises_at_risk) > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: A promised deadline on {{ $labels.model }} is likely to be missed.
          description: Resume or add a worker. The admin's front page names the jobs.

      - alert: InferenceFlowBatchStuck
        expr: max by (status) (inferenceflow_oldest_chore_age_seconds) > 3600
        labels: {severity: page}
        annotations:
          summary: A batch has been {{ $labels.status }} for over an hour.
          description: The control worker's log says why. Look for a full disk.

      - alert: InferenceFlowBooksDoNotBalance
        expr: max(inferenceflow_books_mismatches) > 0
        labels: {severity: page}
        annotations:
          summary: The ledger does not match the wallets or the usage.
          description: Run `inferenceflow reconcile`, which lists each difference.

      - alert: InferenceFlowMachineMayBeLeaking
        expr: >-
          max(inferenceflow_overdue_instances) > 0
          or max(inferenceflow_watchdog_findings{kind="unconfirmed"}) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: A rented machine that should be gone may still be costing money.
          description: See `inferenceflow instances`, and the provider's own console.
