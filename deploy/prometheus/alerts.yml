# For metrics that memprobe.timer refreshes every hour. Test with: promtool test rules alerts_test.yml
groups:
  - name: memprobe
    rules:
      - alert: MemprobeFinding
        expr: memprobe_findings > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.probe }} found {{ $labels.kind }} on {{ $labels.device }}"
      - alert: MemprobeCouldNotCheck
        expr: memprobe_success == 0 unless on (instance) memprobe_findings > 0
        for: 90m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: memprobe could not check twice in a row"
      - alert: MemprobeWithoutTorch
        expr: memprobe_info{torch=""}
        for: 90m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: memprobe finds no PyTorch, so it checks no operator; set MEMPROBE_TORCH"
      - alert: MemprobeStale
        expr: time() - memprobe_last_run_timestamp_seconds > 3 * 3600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: memprobe has not run for three hours"
