# A plain Prometheus rule file. The chart narrows each `run!=""` to its own namespace.
groups:
  - name: genk8s
    rules:
      - alert: Genk8sRunStalled
        expr: max by (namespace, run) (genk8s_progress_age_seconds{run!=""}) > 900
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} has made no progress for 15 minutes.
          runbook_url: docs/monitoring.md#genk8srunstalled

      - alert: Genk8sCheckpointTooOld
        expr: max by (namespace, run) (genk8s_checkpoint_age_seconds{run!=""}) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has saved no checkpoint for an hour.
          runbook_url: docs/monitoring.md#genk8scheckpointtooold

      # These counters carry on in new pods, which are new series, so `increase` would miss the very events they count.
      - alert: Genk8sUploadsFailing
        expr: |
          max by (namespace, run) (genk8s_checkpoint_failures_total{run!=""})
            - min by (namespace, run) (min_over_time(genk8s_checkpoint_failures_total{run!=""}[30m])) >= 2
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} failed to store {{ $value }} checkpoints in 30 minutes.
          runbook_url: docs/monitoring.md#genk8suploadsfailing

      - alert: Genk8sRestartLoop
        expr: |
          sum by (namespace, run) (
            max by (namespace, run, cause) (max_over_time(genk8s_restarts_total{run!="", cause!~"resized|stopped|finished"}[30m]))
              - min by (namespace, run, cause) (min_over_time(genk8s_restarts_total{run!=""}[30m]))
          ) >= 3
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} restarted {{ $value }} times in 30 minutes.
          runbook_url: docs/monitoring.md#genk8srestartloop

      # Only NaN and infinity, times zero, are not zero. The start of fp16 loss scaling skips fewer than 20 updates.
      - alert: Genk8sLossNotFinite
        expr: |
          count by (namespace, run) (
            genk8s_loss{run!=""} * 0 != 0
              or increase(genk8s_skipped_updates_total{run!="", reason="nonfinite"}[10m]) > 20
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} has a loss or gradients that are not finite.
          runbook_url: docs/monitoring.md#genk8slossnotfinite

      # The pods exit just after they have reported it, so the alert looks back.
      - alert: Genk8sRunDiverged
        expr: max by (namespace, run) (max_over_time(genk8s_diverged{run!=""}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} has diverged and stopped.
          runbook_url: docs/monitoring.md#genk8srundiverged

      # A node that corrupts a state may have to stay for want of a spare, so that counts too.
      - alert: Genk8sBadHardware
        expr: |
          max by (namespace, run) (genk8s_evicted_nodes{run!=""}) > 0
            or max by (namespace, run) (genk8s_restarts_total{run!="", cause="corrupt"})
              - min by (namespace, run) (min_over_time(genk8s_restarts_total{run!="", cause="corrupt"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has put a node aside, or found a rank's state corrupt.
          runbook_url: docs/monitoring.md#genk8sbadhardware

      - alert: Genk8sStraggler
        expr: max by (namespace, run) (avg_over_time(genk8s_slowest_rank_ratio{run!=""}[2m])) > 1.3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One rank of run {{ $labels.run }} takes {{ $value | printf "%.1f" }} times as long as the others.
          runbook_url: docs/monitoring.md#genk8sstraggler

      - alert: Genk8sStarvedOfData
        expr: |
          sum by (namespace, run) (rate(genk8s_phase_seconds_total{run!="", phase="data"}[5m]))
            / sum by (namespace, run) (rate(genk8s_phase_seconds_total{run!=""}[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} waits for data in {{ $value | humanizePercentage }} of its step time.
          runbook_url: docs/monitoring.md#genk8sstarvedofdata
