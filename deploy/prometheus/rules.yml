groups:
  - name: attnd
    rules:
      - alert: AttndDown
        expr: up{job="attnd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "attnd on {{ $labels.instance }} is not responding to scrapes."

      - alert: AttndDeviceLost
        expr: attnd_device_lost == 1
        labels: {severity: critical}
        annotations:
          summary: "attnd on {{ $labels.instance }} has lost its device, and with it all sequences."

      # The server exits after device loss, often before a scrape can trigger AttndDeviceLost.
      - alert: AttndRestarted
        expr: changes(attnd_start_time_seconds[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "attnd on {{ $labels.instance }} has restarted and lost its sequences."

      - alert: AttndCacheNearlyFull
        expr: attnd_cache_free_bytes / attnd_cache_bytes < 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Less than 5% of the KV cache on {{ $labels.instance }} is free."

      - alert: AttndRefusingWork
        expr: sum by (instance, reason) (rate(attnd_refusals_total{reason=~"CACHE_FULL|QUEUE_FULL"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "attnd on {{ $labels.instance }} has been rejecting calls for 10 minutes with reason {{ $labels.reason }}."

      # Errors that the caller caused, such as INVALID_ARGUMENT, are excluded.
      - alert: AttndErrors
        expr: >
          sum by (instance) (rate(attnd_errors_total{code=~"DEADLINE_EXCEEDED|INTERNAL|UNAVAILABLE|UNKNOWN|DATA_LOSS"}[5m]))
          > 0.01 * sum by (instance) (rate(attnd_request_seconds_count[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 1% of calls to attnd on {{ $labels.instance }} are failing."

      # A token takes one step per layer, so 50 ms per step is 1.6 s per token with 32 layers.
      - alert: AttndSlowDecode
        expr: >
          histogram_quantile(0.99, sum by (instance, le) (rate(attnd_request_seconds_bucket{phase="decode"}[5m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 latency of decode steps on {{ $labels.instance }} exceeds 50 ms."
