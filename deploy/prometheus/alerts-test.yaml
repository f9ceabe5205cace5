# promtool test rules deploy/prometheus/alerts-test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: ClmAbsent fires
    interval: 1m
    input_series: []
    alert_rule_test:
      - {alertname: ClmAbsent, eval_time: 9m, exp_alerts: []}
      - alertname: ClmAbsent
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus scrapes no clm controller.
              runbook: docs/runbook.md#clmabsent
  - name: ClmAbsent is quiet
    interval: 1m
    input_series:
      - series: clm_leader{job="clm"}
        values: 0+0x15
    alert_rule_test:
      - {alertname: ClmAbsent, eval_time: 15m, exp_alerts: []}

  - name: ClmNoLeader fires
    interval: 1m
    input_series:
      - series: clm_leader{job="clm", instance="a"}
        values: 0+0x10
      - series: clm_leader{job="clm", instance="b"}
        values: 0+0x10
    alert_rule_test:
      - {alertname: ClmNoLeader, eval_time: 4m, exp_alerts: []}
      - alertname: ClmNoLeader
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: clm}
            exp_annotations:
              summary: No replica of clm leads, so no cluster is updated.
              runbook: docs/runbook.md#clmnoleader
  - name: ClmNoLeader is quiet
    interval: 1m
    input_series:
      - series: clm_leader{job="clm", instance="a"}
        values: 0+0x10
      - series: clm_leader{job="clm", instance="b"}
        values: 1+0x10
    alert_rule_test:
      - {alertname: ClmNoLeader, eval_time: 10m, exp_alerts: []}

  - name: ClmSeveralLeaders fires
    interval: 1m
    input_series:
      - series: clm_leader{job="clm", instance="a"}
        values: 1+0x10
      - series: clm_leader{job="clm", instance="b"}
        values: 1+0x10
    alert_rule_test:
      - {alertname: ClmSeveralLeaders, eval_time: 4m, exp_alerts: []}
      - alertname: ClmSeveralLeaders
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: clm}
            exp_annotations:
              summary: Several replicas of clm act at once.
              runbook: docs/runbook.md#clmseveralleaders
  - name: ClmSeveralLeaders is quiet
    interval: 1m
    input_series:
      - series: clm_leader{job="clm", instance="a"}
        values: 0+0x10
      - series: clm_leader{job="clm", instance="b"}
        values: 1+0x10
    alert_rule_test:
      - {alertname: ClmSeveralLeaders, eval_time: 10m, exp_alerts: []}

  - name: ClmProblems fires
    interval: 1m
    input_series:
      - series: clm_problems{job="clm"}
        values: 1+0x20
    alert_rule_test:
      - {alertname: ClmProblems, eval_time: 14m, exp_alerts: []}
      - alertname: ClmProblems
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm}
            exp_annotations:
              summary: A part of clm does not work.
              runbook: docs/runbook.md#clmproblems
  - name: ClmProblems is quiet
    interval: 1m
    input_series:
      - series: clm_problems{job="clm"}
        values: 1+0x10 0+0x10
    alert_rule_test:
      - {alertname: ClmProblems, eval_time: 20m, exp_alerts: []}

  - name: ClmPollStale fires
    interval: 1m
    input_series:
      - series: clm_last_poll_age_seconds{job="clm", source="channel"}
        values: 3660+60x10
    alert_rule_test:
      - {alertname: ClmPollStale, eval_time: 4m, exp_alerts: []}
      - alertname: ClmPollStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm, source: channel}
            exp_annotations:
              summary: The channel has not been read for over an hour.
              runbook: docs/runbook.md#clmpollstale
  - name: ClmPollStale is quiet
    interval: 1m
    input_series:
      - series: clm_last_poll_age_seconds{job="clm", source="channel"}
        values: 0+60x10
    alert_rule_test:
      - {alertname: ClmPollStale, eval_time: 10m, exp_alerts: []}

  - name: ClmUpdatesFailing fires
    interval: 1m
    input_series:
      - series: clm_updates_total{job="clm", outcome="failed"}
        values: 0 1 2+0x10
    alert_rule_test:
      - {alertname: ClmUpdatesFailing, eval_time: 4m, exp_alerts: []}
      - alertname: ClmUpdatesFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm}
            exp_annotations:
              summary: Several updates have failed within an hour.
              runbook: docs/runbook.md#clmupdatesfailing
  - name: ClmUpdatesFailing is quiet
    interval: 1m
    input_series:
      - series: clm_updates_total{job="clm", outcome="failed"}
        values: 0 1+0x10
      - series: clm_updates_total{job="clm", outcome="preempted"}
        values: 0+1x10
    alert_rule_test:
      - {alertname: ClmUpdatesFailing, eval_time: 10m, exp_alerts: []}

  - name: ClmClusterInvalid fires
    interval: 1m
    input_series:
      - series: clm_cluster_waiting{job="clm", cluster="shop", reason="unmatched"}
        values: 1+0x35
    alert_rule_test:
      - {alertname: ClmClusterInvalid, eval_time: 29m, exp_alerts: []}
      - alertname: ClmClusterInvalid
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm, cluster: shop, reason: unmatched}
            exp_annotations:
              summary: Cluster shop is unmatched, and gets no updates.
              runbook: docs/runbook.md#clmclusterinvalid
  - name: ClmClusterInvalid is quiet
    interval: 1m
    input_series:
      - series: clm_cluster_waiting{job="clm", cluster="shop", reason="window"}
        values: 1+0x35
    alert_rule_test:
      - {alertname: ClmClusterInvalid, eval_time: 35m, exp_alerts: []}

  - name: ClmClusterOutdated fires
    interval: 1m
    input_series:
      - series: clm_cluster_outdated_seconds{job="clm", cluster="shop"}
        values: 700000+0x65
    alert_rule_test:
      - {alertname: ClmClusterOutdated, eval_time: 59m, exp_alerts: []}
      - alertname: ClmClusterOutdated
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm, cluster: shop}
            exp_annotations:
              summary: Cluster shop has been outdated for over eight days.
              runbook: docs/runbook.md#clmclusteroutdated
  - name: ClmClusterOutdated is quiet
    interval: 1m
    input_series:
      - series: clm_cluster_outdated_seconds{job="clm", cluster="shop"}
        values: 700000+0x65
      - series: clm_cluster_waiting{job="clm", cluster="shop", reason="freeze"}
        values: 1+0x65
      - series: clm_cluster_outdated_seconds{job="clm", cluster="weekly"}
        values: 604800+0x65
    alert_rule_test:
      - {alertname: ClmClusterOutdated, eval_time: 65m, exp_alerts: []}

  - name: ClmStageHalted fires
    interval: 1m
    input_series:
      - series: clm_stage_halted{job="clm", stage="test", track="main"}
        values: 1+0x10
    alert_rule_test:
      - {alertname: ClmStageHalted, eval_time: 4m, exp_alerts: []}
      - alertname: ClmStageHalted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm, stage: test, track: main}
            exp_annotations:
              summary: Stage test is halted on main.
              runbook: docs/runbook.md#clmstagehalted
  - name: ClmStageHalted is quiet
    interval: 1m
    input_series:
      - series: clm_stage_halted{job="clm", stage="test", track="main"}
        values: 0+0x10
    alert_rule_test:
      - {alertname: ClmStageHalted, eval_time: 10m, exp_alerts: []}

  - name: ClmGatesFailing fires
    interval: 1m
    input_series:
      - series: clm_stage_gates_failing{job="clm", stage="test", track="main"}
        values: 2+0x35
    alert_rule_test:
      - {alertname: ClmGatesFailing, eval_time: 29m, exp_alerts: []}
      - alertname: ClmGatesFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm, stage: test, track: main}
            exp_annotations:
              summary: The gates of stage test keep failing on main.
              runbook: docs/runbook.md#clmgatesfailing
  - name: ClmGatesFailing is quiet
    interval: 1m
    input_series:
      - series: clm_stage_gates_failing{job="clm", stage="test", track="main"}
        values: 2+0x10 0+0x30
    alert_rule_test:
      - {alertname: ClmGatesFailing, eval_time: 35m, exp_alerts: []}

  - name: ClmApprovalOverdue fires
    interval: 1m
    input_series:
      - series: clm_clusters_waiting{job="clm", reason="approval"}
        values: 3+0x1445
    alert_rule_test:
      - {alertname: ClmApprovalOverdue, eval_time: 1439m, exp_alerts: []}
      - alertname: ClmApprovalOverdue
        eval_time: 1445m
        exp_alerts:
          - exp_labels: {severity: info, job: clm}
            exp_annotations:
              summary: Clusters have waited a day for an approval.
              runbook: docs/runbook.md#clmapprovaloverdue
  - name: ClmApprovalOverdue is quiet
    interval: 1m
    input_series:
      - series: clm_clusters_waiting{job="clm", reason="approval"}
        values: 0+0x1445
      - series: clm_clusters_waiting{job="clm", reason="window"}
        values: 3+0x1445
    alert_rule_test:
      - {alertname: ClmApprovalOverdue, eval_time: 1445m, exp_alerts: []}

  - name: ClmQueueLong fires
    interval: 1m
    input_series:
      - series: clm_queue_depth{job="clm"}
        values: 4+0x365
    alert_rule_test:
      - {alertname: ClmQueueLong, eval_time: 359m, exp_alerts: []}
      - alertname: ClmQueueLong
        eval_time: 365m
        exp_alerts:
          - exp_labels: {severity: info, job: clm}
            exp_annotations:
              summary: Clusters have been queueing for a worker for six hours.
              runbook: docs/runbook.md#clmqueuelong
  - name: ClmQueueLong is quiet
    interval: 1m
    input_series:
      - series: clm_queue_depth{job="clm"}
        values: 4+0x300 0+0x70
    alert_rule_test:
      - {alertname: ClmQueueLong, eval_time: 365m, exp_alerts: []}

  - name: ClmPodBlocked fires
    interval: 1m
    input_series:
      - series: clm_pod_blocked_seconds{job="clm", cluster="shop", pod="default/db-0", budget="db"}
        values: 3660+60x10
    alert_rule_test:
      - {alertname: ClmPodBlocked, eval_time: 4m, exp_alerts: []}
      - alertname: ClmPodBlocked
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm, cluster: shop, pod: default/db-0, budget: db}
            exp_annotations:
              summary: Pod default/db-0 has held a drain in shop for over an hour.
              runbook: docs/runbook.md#clmpodblocked
  - name: ClmPodBlocked is quiet
    interval: 1m
    input_series:
      - series: clm_pod_blocked_seconds{job="clm", cluster="shop", pod="default/db-0", budget="db"}
        values: 0+60x10
    alert_rule_test:
      - {alertname: ClmPodBlocked, eval_time: 10m, exp_alerts: []}

  - name: ClmPodsForced fires
    interval: 1m
    input_series:
      - series: clm_forced_deletions_total{job="clm"}
        values: 0 1+0x10
    alert_rule_test:
      - alertname: ClmPodsForced
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm}
            exp_annotations:
              summary: Pods were deleted in spite of their disruption budgets.
              runbook: docs/runbook.md#clmpodsforced
  - name: ClmPodsForced is quiet
    interval: 1m
    input_series:
      - series: clm_forced_deletions_total{job="clm"}
        values: 1+0x5
    alert_rule_test:
      - {alertname: ClmPodsForced, eval_time: 5m, exp_alerts: []}

  - name: ClmDrift fires
    interval: 1m
    input_series:
      - series: clm_drift_objects{job="clm", cluster="shop", state="missing"}
        values: 1+0x40
    alert_rule_test:
      - {alertname: ClmDrift, eval_time: 29m, exp_alerts: []}
      - alertname: ClmDrift
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm, cluster: shop}
            exp_annotations:
              summary: Objects in shop differ from the release that it has.
              runbook: docs/runbook.md#clmdrift
  - name: ClmDrift is quiet
    interval: 1m
    input_series:
      - series: clm_drift_objects{job="clm", cluster="shop", state="left_behind"}
        values: 3+0x40
    alert_rule_test:
      - {alertname: ClmDrift, eval_time: 35m, exp_alerts: []}

  - name: ClmDriftCheckFailing fires
    interval: 1m
    input_series:
      - series: clm_drift_check_failing{job="clm", cluster="shop"}
        values: 1+0x130
    alert_rule_test:
      - alertname: ClmDriftCheckFailing
        eval_time: 130m
        exp_alerts:
          - exp_labels: {severity: warning, job: clm, cluster: shop}
            exp_annotations:
              summary: Cluster shop cannot be checked for drift.
              runbook: docs/runbook.md#clmdriftcheckfailing
  - name: ClmDriftCheckFailing is quiet
    interval: 1m
    input_series:
      - series: clm_drift_check_failing{job="clm", cluster="shop"}
        values: 1+0x60 0+0x70
    alert_rule_test:
      - {alertname: ClmDriftCheckFailing, eval_time: 130m, exp_alerts: []}
