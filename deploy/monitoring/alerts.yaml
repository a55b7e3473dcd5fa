# Every gateway shows the region's gauges, hence `max`. Only the leader counts events, hence `sum`.
groups:
  - name: spanloom-gateways
    rules:
      - alert: SpanloomNoLeader
        # Looking back a day makes this fire for a region whose gateways are all down, too.
        expr: |
          max by (job) (max_over_time(spanloom_gateway_leads[1d]))
            unless on (job) spanloom_gateway_leads == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway of {{ $labels.job }} leads.
          description: Running jobs go on, but none starts or stops. Read the gateways' logs, and check NATS.
      - alert: SpanloomLogUnreachable
        expr: spanloom_log_reachable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Gateway {{ $labels.instance }} gets no answer from the log.
          description: It can take no changes. Check the NATS servers, and that the stream has a quorum.
      - alert: SpanloomCannotDecide
        expr: max by (job) (spanloom_trouble{cause="cannot_decide"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Every scheduling round of {{ $labels.job }} hits a fault in Spanloom.
          description: Running jobs go on, but none starts or stops. The leader's log has the traceback.
      - alert: SpanloomCannotWrite
        expr: max by (job) (spanloom_trouble{cause=~"cannot_write|no_leader"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A gateway of {{ $labels.job }} gets nothing written to the log.
          description: "`spanloom status` and `/readyz` give the cause."
      - alert: SpanloomLogFull
        expr: max by (job) (spanloom_trouble{cause="log_full"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The NATS store of {{ $labels.job }}, or the disk under it, is full.
          description: Jobs can be cancelled, but none is taken or started. Give it room, and check the archive.
      - alert: SpanloomStoreFilling
        # A gateway cannot read a server's cap. With no limit on its account, this takes the 100GB of deploy/nats.
        expr: >-
          max by (job) (
            spanloom_store_used_bytes / spanloom_store_limit_bytes or spanloom_store_used_bytes / (100 * 2^30)
          ) > 0.75
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The NATS account of {{ $labels.job }} has used over 75% of its limit.
          description: Check that every gateway archives, since only what all have archived is purged.
      - alert: SpanloomArchiveBehind
        expr: spanloom_archive_lag_records > 5000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The archive of gateway {{ $labels.instance }} is behind the log, or unusable.
          description: Nothing is purged meanwhile, so NATS's store fills. The gateway's log gives the cause.
      - alert: SpanloomLogLagging
        expr: spanloom_log_lag_records > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} is {{ $value }} records behind the log.
          description: It answers late, and would be slow to take over. Check its CPU and its link to NATS.
      - alert: SpanloomSlowWrites
        expr: histogram_quantile(0.99, sum by (job, le) (rate(spanloom_append_seconds_bucket[10m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Writes to the log of {{ $labels.job }} take over a second.
          description: Every decision waits for one. Check the disks of the NATS servers.
      - alert: SpanloomDecisionFaults
        expr: sum by (job) (increase(spanloom_decide_errors_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A round or a command of {{ $labels.job }} hit a fault in Spanloom.
          description: The leader's log has the traceback.
      - alert: SpanloomJobFaults
        expr: sum by (job) (increase(spanloom_job_faults_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A job of {{ $labels.job }} was failed for a fault in Spanloom.
          description: Its reason is `internal_error`, and the leader's log has the traceback.
      - alert: SpanloomWebhooksLost
        expr: sum by (job) (increase(spanloom_webhook_messages_total{outcome!="delivered"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A webhook of {{ $labels.job }} is losing messages.
          description: If its receiver fails, the leader's log says which and why. If not, the receiver is too slow.
      - alert: SpanloomObservationsSetAside
        # Not `increase`: a gateway that starts counts the old ones again as it reads the log.
        expr: |
          max by (job) (spanloom_observations_set_aside_total)
            > max by (job) (spanloom_observations_set_aside_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: An edge of {{ $labels.job }} writes messages that the gateways cannot read.
          description: The gateways' logs name it. Compare the formats in `spanloom gateways`.
  - name: spanloom-region
    rules:
      - alert: SpanloomClusterNotReady
        expr: max by (job, cluster) (spanloom_cluster_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Cluster {{ $labels.cluster }} is silent, or has never reported.
          description: It gets no new work, and its GPUs stay booked. Run `spanloom doctor` in it.
      - alert: SpanloomUnhealthyGpus
        expr: |
          max by (job, cluster, model) (spanloom_unhealthy_gpus)
            / max by (job, cluster, model) (spanloom_gpus) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the {{ $labels.model }} GPUs of {{ $labels.cluster }} are unhealthy.
          description: "`spanloom health` names them and their causes."
      - alert: SpanloomTelemetryFailing
        expr: |
          sum by (job, cluster, source) (increase(spanloom_telemetry_failures_total[15m]))
            / sum by (job, cluster, source) (increase(spanloom_telemetry_reads_total[15m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most reads of {{ $labels.source }} in {{ $labels.cluster }} fail.
          description: Faults may go unseen. `spanloom health` gives the cause.
      - alert: SpanloomSpineFull
        expr: |
          max by (job, cluster, peer) (spanloom_spine_reserved_bytes_per_second)
            / max by (job, cluster, peer) (spanloom_spine_capacity_bytes_per_second) > 0.9
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over 90% of the link from {{ $labels.cluster }} to {{ $labels.peer }} is reserved.
          description: Jobs that span may wait for bandwidth while GPUs are free.
  - name: spanloom-jobs
    rules:
      - alert: SpanloomUrgentJobWaits
        expr: max by (job, class) (spanloom_longest_wait_seconds{class!="batch"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job of class {{ $labels.class }} has waited over 15 minutes.
          description: "`spanloom jobs --state queued` lists it, and `spanloom why` says why."
      - alert: SpanloomFragmented
        expr: |
          sum by (job) (max by (job, cluster, model) (spanloom_scattered_gpus))
            / sum by (job) (max by (job, cluster, model) (spanloom_gpus)) > 0.1
            and on (job) spanloom_waiting_gpus > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Jobs wait in {{ $labels.job }} while over 10% of its GPUs idle on nodes that are partly used.
          description: Consider raising the policy's `defrag_gpus_per_hour`.
      - alert: SpanloomEvictionStorm
        expr: |
          sum by (job) (increase(spanloom_released_gpus_total{ended_by="preempted"}[1h]))
            / sum by (job) (max by (job, cluster, model) (spanloom_gpus)) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: In an hour, evictions in {{ $labels.job }} took as many GPUs as half the region.
          description: Look for a tenant that keeps reclaiming its floor, and consider raising `min_run_s`.
