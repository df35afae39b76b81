# For `promtool test rules`. Run "bad" must fire each alert and run "good", just short of it, must not.
rule_files: [../../charts/genk8s/alerts/rules.yaml]
evaluation_interval: 1m
tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'genk8s_progress_age_seconds{run="bad", pod="0"}', values: 0+60x20 1x5}
      - {series: 'genk8s_progress_age_seconds{run="bad", pod="1"}', values: 0+60x20 1x5}
      - {series: 'genk8s_progress_age_seconds{run="good"}', values: 0+60x14 1x11}
    alert_rule_test:
      - {alertname: Genk8sRunStalled, eval_time: 15m}
      - alertname: Genk8sRunStalled
        eval_time: 17m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: Run bad has made no progress for 15 minutes.
              runbook_url: docs/monitoring.md#genk8srunstalled
      - {alertname: Genk8sRunStalled, eval_time: 22m}

  - name: checkpoint too old, in one of two namespaces, with a name that looks like a template
    interval: 1m
    input_series:
      - {series: 'genk8s_checkpoint_age_seconds{namespace="a", run="{{ bad }}"}', values: 0+60x70}
      - {series: 'genk8s_checkpoint_age_seconds{namespace="b", run="{{ bad }}"}', values: 0+60x62 0+60x8}
    alert_rule_test:
      - {alertname: Genk8sCheckpointTooOld, eval_time: 62m}
      - alertname: Genk8sCheckpointTooOld
        eval_time: 67m
        exp_alerts:
          - exp_labels: {namespace: a, run: "{{ bad }}", severity: warning}
            exp_annotations:
              summary: "Run {{ bad }} has saved no checkpoint for an hour."
              runbook_url: docs/monitoring.md#genk8scheckpointtooold

  - name: uploads failing; a single new failure, and old ones, are not enough
    interval: 1m
    input_series:
      - {series: 'genk8s_checkpoint_failures_total{run="bad"}', values: 0x9 1x9 2x40}
      - {series: 'genk8s_checkpoint_failures_total{run="good"}', values: 7x9 8x50}
    alert_rule_test:
      - {alertname: Genk8sUploadsFailing, eval_time: 15m}
      - alertname: Genk8sUploadsFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: Run bad failed to store 2 checkpoints in 30 minutes.
              runbook_url: docs/monitoring.md#genk8suploadsfailing
      - {alertname: Genk8sUploadsFailing, eval_time: 45m}

  - name: restart loop in which every restart is a new pod; resizes, and one restart seen by three pods, are none
    interval: 1m
    input_series:
      - {series: 'genk8s_restarts_total{run="bad", cause="crash", pod="0"}', values: 0x4 stale}
      - {series: 'genk8s_restarts_total{run="bad", cause="crash", pod="1"}', values: _x6 1x4 stale}
      - {series: 'genk8s_restarts_total{run="bad", cause="crash", pod="2"}', values: _x12 2x50}
      - {series: 'genk8s_restarts_total{run="bad", cause="hang", pod="2"}', values: _x12 0x4 1x45}
      - {series: 'genk8s_restarts_total{run="good", cause="resized", pod="0"}', values: 0+1x60}
      - {series: 'genk8s_restarts_total{run="good", cause="crash", pod="0"}', values: 5x9 6x50}
      - {series: 'genk8s_restarts_total{run="good", cause="crash", pod="1"}', values: 5x9 6x50}
      - {series: 'genk8s_restarts_total{run="good", cause="crash", pod="2"}', values: 5x9 6x50}
    alert_rule_test:
      - {alertname: Genk8sRestartLoop, eval_time: 15m}
      - alertname: Genk8sRestartLoop
        eval_time: 20m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: Run bad restarted 3 times in 30 minutes.
              runbook_url: docs/monitoring.md#genk8srestartloop
      - {alertname: Genk8sRestartLoop, eval_time: 55m}

  - name: loss not finite; a negative loss, spikes and the start of loss scaling are fine
    interval: 1m
    input_series:
      - {series: 'genk8s_loss{run="nan"}', values: 1 1 1 NaN NaN NaN NaN}
      - {series: 'genk8s_loss{run="inf"}', values: 1 1 1 Inf Inf Inf Inf}
      - {series: 'genk8s_skipped_updates_total{run="gradients", reason="nonfinite"}', values: 0 0 0 50 100 150 200}
      - {series: 'genk8s_loss{run="good"}', values: 1 0 -1 -2 -3 -4 -5}
      - {series: 'genk8s_skipped_updates_total{run="good", reason="nonfinite"}', values: 0 16x5}
      - {series: 'genk8s_skipped_updates_total{run="good", reason="spike"}', values: 0+50x6}
    alert_rule_test:
      - {alertname: Genk8sLossNotFinite, eval_time: 3m}
      - alertname: Genk8sLossNotFinite
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run: nan, severity: critical}
            exp_annotations:
              summary: Run nan has a loss or gradients that are not finite.
              runbook_url: docs/monitoring.md#genk8slossnotfinite
          - exp_labels: {run: inf, severity: critical}
            exp_annotations:
              summary: Run inf has a loss or gradients that are not finite.
              runbook_url: docs/monitoring.md#genk8slossnotfinite
          - exp_labels: {run: gradients, severity: critical}
            exp_annotations:
              summary: Run gradients has a loss or gradients that are not finite.
              runbook_url: docs/monitoring.md#genk8slossnotfinite

  - name: straggler; a short slow spell is none
    interval: 1m
    input_series:
      - {series: 'genk8s_slowest_rank_ratio{run="bad"}', values: 1.5x15}
      - {series: 'genk8s_slowest_rank_ratio{run="good"}', values: 3x4 1.2x10}
    alert_rule_test:
      - {alertname: Genk8sStraggler, eval_time: 8m}
      - alertname: Genk8sStraggler
        eval_time: 14m
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations:
              summary: One rank of run bad takes 1.5 times as long as the others.
              runbook_url: docs/monitoring.md#genk8sstraggler

  - name: a run that diverged, also after its pods have gone
    interval: 1m
    input_series:
      - {series: 'genk8s_diverged{run="bad"}', values: 0x5 1}
      - {series: 'genk8s_diverged{run="good"}', values: 0x30}
    alert_rule_test:
      - {alertname: Genk8sRunDiverged, eval_time: 4m}
      - alertname: Genk8sRunDiverged
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: Run bad has diverged and stopped.
              runbook_url: docs/monitoring.md#genk8srundiverged

  - name: starved of data; a run that stands still is not
    interval: 1m
    input_series:
      - {series: 'genk8s_phase_seconds_total{run="bad", rank="0", phase="data"}', values: 0+30x20}
      - {series: 'genk8s_phase_seconds_total{run="bad", rank="0", phase="compute"}', values: 0+30x20}
      - {series: 'genk8s_phase_seconds_total{run="good", rank="0", phase="data"}', values: 0+9x20}
      - {series: 'genk8s_phase_seconds_total{run="good", rank="0", phase="compute"}', values: 0+51x20}
      - {series: 'genk8s_phase_seconds_total{run="still", rank="0", phase="data"}', values: 500x20}
    alert_rule_test:
      - {alertname: Genk8sStarvedOfData, eval_time: 8m}
      - alertname: Genk8sStarvedOfData
        eval_time: 15m
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations:
              summary: Run bad waits for data in 50% of its step time.
              runbook_url: docs/monitoring.md#genk8sstarvedofdata

  - name: bad hardware; an old corruption is not enough
    interval: 1m
    input_series:
      - {series: 'genk8s_evicted_nodes{run="evicted", defect="slow"}', values: 0x9 1x20}
      - {series: 'genk8s_restarts_total{run="mended", cause="corrupt"}', values: 0x9 1x20}
      - {series: 'genk8s_evicted_nodes{run="good", defect="slow"}', values: 0x30}
      - {series: 'genk8s_restarts_total{run="good", cause="corrupt"}', values: 2x30}
    alert_rule_test:
      - {alertname: Genk8sBadHardware, eval_time: 8m}
      - alertname: Genk8sBadHardware
        eval_time: 12m
        exp_alerts:
          - exp_labels: {run: evicted, severity: warning}
            exp_annotations:
              summary: Run evicted has put a node aside, or found a rank's state corrupt.
              runbook_url: docs/monitoring.md#genk8sbadhardware
          - exp_labels: {run: mended, severity: warning}
            exp_annotations:
              summary: Run mended has put a node aside, or found a rank's state corrupt.
              runbook_url: docs/monitoring.md#genk8sbadhardware
