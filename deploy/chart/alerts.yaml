# Each alert has an entry in docs/runbook.md, and tests in deploy/prometheus/alerts-test.yaml.
# The label job tells the controllers of a split fleet apart.
groups:
  - name: clm
    rules:
      - alert: ClmAbsent
        expr: absent(clm_leader)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Prometheus scrapes no clm controller.
          runbook: docs/runbook.md#clmabsent
      - alert: ClmNoLeader
        expr: max by (namespace, job) (clm_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} leads, so no cluster is updated.
          runbook: docs/runbook.md#clmnoleader
      - alert: ClmSeveralLeaders
        expr: sum by (namespace, job) (clm_leader) > 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Several replicas of {{ $labels.job }} act at once.
          runbook: docs/runbook.md#clmseveralleaders
      - alert: ClmProblems
        expr: max by (namespace, job) (clm_problems) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A part of {{ $labels.job }} does not work.
          runbook: docs/runbook.md#clmproblems
      - alert: ClmPollStale
        expr: min by (namespace, job, source) (clm_last_poll_age_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.source }} has not been read for over an hour.
          runbook: docs/runbook.md#clmpollstale
      # increase() extrapolates, so a single failure can read as a little more than 1.
      - alert: ClmUpdatesFailing
        expr: sum by (namespace, job) (increase(clm_updates_total{outcome="failed"}[1h])) > 1.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Several updates have failed within an hour.
          runbook: docs/runbook.md#clmupdatesfailing
      - alert: ClmClusterInvalid
        expr: max by (namespace, job, cluster, reason) (clm_cluster_waiting{reason=~"invalid|unmatched"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Cluster {{ $labels.cluster }} is {{ $labels.reason }}, and gets no updates.
          runbook: docs/runbook.md#clmclusterinvalid
      - alert: ClmClusterOutdated
        expr: |-
          max by (namespace, job, cluster) (clm_cluster_outdated_seconds) > 8 * 86400
          unless on (namespace, job, cluster) clm_cluster_waiting{reason=~"blocked|freeze"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Cluster {{ $labels.cluster }} has been outdated for over eight days.
          runbook: docs/runbook.md#clmclusteroutdated
      - alert: ClmStageHalted
        expr: max by (namespace, job, stage, track) (clm_stage_halted) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Stage {{ $labels.stage }} is halted on {{ $labels.track }}.
          runbook: docs/runbook.md#clmstagehalted
      - alert: ClmGatesFailing
        expr: max by (namespace, job, stage, track) (clm_stage_gates_failing) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The gates of stage {{ $labels.stage }} keep failing on {{ $labels.track }}.
          runbook: docs/runbook.md#clmgatesfailing
      - alert: ClmApprovalOverdue
        expr: max by (namespace, job) (clm_clusters_waiting{reason="approval"}) > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: Clusters have waited a day for an approval.
          runbook: docs/runbook.md#clmapprovaloverdue
      - alert: ClmQueueLong
        expr: max by (namespace, job) (clm_queue_depth) > 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: Clusters have been queueing for a worker for six hours.
          runbook: docs/runbook.md#clmqueuelong
      - alert: ClmPodBlocked
        expr: max by (namespace, job, cluster, pod, budget) (clm_pod_blocked_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pod {{ $labels.pod }} has held a drain in {{ $labels.cluster }} for over an hour.
          runbook: docs/runbook.md#clmpodblocked
      - alert: ClmPodsForced
        expr: sum by (namespace, job) (increase(clm_forced_deletions_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Pods were deleted in spite of their disruption budgets.
          runbook: docs/runbook.md#clmpodsforced
      # A repair comes right after a check, so drift that lasts is not being repaired.
      - alert: ClmDrift
        expr: sum by (namespace, job, cluster) (clm_drift_objects{state=~"missing|changed"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Objects in {{ $labels.cluster }} differ from the release that it has.
          runbook: docs/runbook.md#clmdrift
      - alert: ClmDriftCheckFailing
        expr: max by (namespace, job, cluster) (clm_drift_check_failing) > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: Cluster {{ $labels.cluster }} cannot be checked for drift.
          runbook: docs/runbook.md#clmdriftcheckfailing
