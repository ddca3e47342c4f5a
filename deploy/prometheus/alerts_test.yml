rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'memprobe_success{instance="good"}', values: 1x240}
      - {series: 'memprobe_success{instance="odd"}', values: 0x240}
      - {series: 'memprobe_success{instance="blind"}', values: 0x240}
      - {series: 'memprobe_findings{instance="odd",probe="align",device="cpu",kind="misaligned"}', values: 4x240}
      - {series: 'memprobe_last_run_timestamp_seconds{instance="good"}', values: 0+60x240}
      - {series: 'memprobe_last_run_timestamp_seconds{instance="stuck"}', values: 0x240}
      - {series: 'memprobe_info{instance="good",torch="2.13.0"}', values: 1x240}
      - {series: 'memprobe_info{instance="bare",torch=""}', values: 1x240}
    alert_rule_test:
      - eval_time: 5m
        alertname: MemprobeFinding
        exp_alerts:
          - exp_labels: {severity: critical, instance: odd, probe: align, device: cpu, kind: misaligned}
            exp_annotations: {summary: "odd: align found misaligned on cpu"}
      - {eval_time: 60m, alertname: MemprobeCouldNotCheck, exp_alerts: []}
      - eval_time: 2h
        alertname: MemprobeCouldNotCheck
        exp_alerts:
          - exp_labels: {severity: warning, instance: blind}
            exp_annotations: {summary: "blind: memprobe could not check twice in a row"}
      - eval_time: 2h
        alertname: MemprobeWithoutTorch
        exp_alerts:
          - exp_labels: {severity: warning, instance: bare}
            exp_annotations: {summary: "bare: memprobe finds no PyTorch, so it checks no operator; set MEMPROBE_TORCH"}
      - {eval_time: 2h, alertname: MemprobeStale, exp_alerts: []}
      - eval_time: 4h
        alertname: MemprobeStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: stuck}
            exp_annotations: {summary: "stuck: memprobe has not run for three hours"}
