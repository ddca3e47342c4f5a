# For metrics that memprobe.timer refreshes every hour, or `memprobe run --every`. The label `report` tells the files
# of one node apart. Test with: promtool test rules alerts_test.yml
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
        expr: memprobe_success == 0 unless on (instance, report) (memprobe_findings > 0 or memprobe_running)
        for: 90m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: memprobe could not check twice in a row"
      - alert: MemprobeWithoutTorch
        expr: memprobe_without_torch == 1
        for: 90m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: memprobe finds no PyTorch, so it checks no operator; set MEMPROBE_TORCH"
      # A memprobe that was killed leaves a file that says it is running, so this goes by the file's age alone.
      - alert: MemprobeStale
        expr: time() - memprobe_written_timestamp_seconds > 3 * 3600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: memprobe has not written {{ $labels.report }} for three hours"
      - alert: MemprobeJobWillReachItsLimit
        expr: >
          predict_linear(memprobe_job_bytes[30m], 6 * 3600) > memprobe_limit_bytes
          and memprobe_leaked_bytes_per_second > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: a job leaks, and will reach its memory limit within six hours"
