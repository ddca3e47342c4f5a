rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'memprobe_success{instance="good"}', values: 1x240}
      - {series: 'memprobe_success{instance="odd"}', values: 0x240}
      - {series: 'memprobe_success{instance="blind",report="check"}', values: 0x240}
      - {series: 'memprobe_success{instance="blind",report="job"}', values: 0x240}
      - {series: 'memprobe_running{instance="blind",report="job"}', values: 1x240}
      - {series: 'memprobe_findings{instance="odd",probe="align",device="cpu",kind="misaligned"}', values: 4x240}
      - {series: 'memprobe_written_timestamp_seconds{instance="good"}', values: 0+60x240}
      - {series: 'memprobe_written_timestamp_seconds{instance="killed",report="job"}', values: 0x240}
      - {series: 'memprobe_running{instance="killed",report="job"}', values: 1x240}
      - {series: 'memprobe_info{instance="good",torch=""}', values: 1x240}
      - {series: 'memprobe_without_torch{instance="good"}', values: 0x240}
      - {series: 'memprobe_without_torch{instance="bare"}', values: 1x240}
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
          - exp_labels: {severity: warning, instance: blind, report: check}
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
          - exp_labels: {severity: warning, instance: killed, report: job}
            exp_annotations: {summary: "killed: memprobe has not written job for three hours"}
  - interval: 1m
    input_series:
      - {series: 'memprobe_job_bytes{instance="leaks"}', values: 1000+20x240}
      - {series: 'memprobe_job_bytes{instance="trickles"}', values: 1000+1x240}
      - {series: 'memprobe_job_bytes{instance="loads"}', values: 1000+20x240}
      - {series: 'memprobe_limit_bytes{instance="leaks"}', values: 8000x240}
      - {series: 'memprobe_limit_bytes{instance="trickles"}', values: 8000x240}
      - {series: 'memprobe_limit_bytes{instance="loads"}', values: 8000x240}
      - {series: 'memprobe_leaked_bytes_per_second{instance="leaks"}', values: 0.3x240}
      - {series: 'memprobe_leaked_bytes_per_second{instance="trickles"}', values: 0.02x240}
      - {series: 'memprobe_leaked_bytes_per_second{instance="loads"}', values: 0x240}
      - {series: 'memprobe_running{instance="leaks"}', values: 1x240}
      - {series: 'memprobe_written_timestamp_seconds{instance="leaks"}', values: 0+60x240}
    alert_rule_test:
      - eval_time: 1h
        alertname: MemprobeJobWillReachItsLimit
        exp_alerts:
          - exp_labels: {severity: warning, instance: leaks}
            exp_annotations: {summary: "leaks: a job leaks, and will reach its memory limit within six hours"}
      - {eval_time: 4h, alertname: MemprobeStale, exp_alerts: []}
