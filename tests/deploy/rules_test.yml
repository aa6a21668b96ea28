# Input for `promtool test rules`. Instance "bad" triggers every alert, and instance "good" stays
# just inside every threshold.
rule_files:
  - ../../deploy/prometheus/rules.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="attnd", instance="bad"}', values: 0x20}
      - {series: 'up{job="attnd", instance="good"}', values: 1x20}
      - {series: 'attnd_device_lost{instance="bad"}', values: 1x20}
      - {series: 'attnd_device_lost{instance="good"}', values: 0x20}
      - {series: 'attnd_start_time_seconds{instance="bad"}', values: 1x10 600x9}
      - {series: 'attnd_start_time_seconds{instance="good"}', values: 1x20}
      - {series: 'attnd_cache_bytes{instance="bad"}', values: 100x20}
      - {series: 'attnd_cache_bytes{instance="good"}', values: 100x20}
      - {series: 'attnd_cache_free_bytes{instance="bad"}', values: 4x20}
      - {series: 'attnd_cache_free_bytes{instance="good"}', values: 6x20}
      - {series: 'attnd_refusals_total{instance="bad", reason="QUEUE_FULL"}', values: 0+1x20}
      - {series: 'attnd_refusals_total{instance="good", reason="QUOTA"}', values: 0+1x20}
      - {series: 'attnd_request_seconds_count{instance="bad"}', values: 0+1000x20}
      - {series: 'attnd_request_seconds_count{instance="good"}', values: 0+1000x20}
      - {series: 'attnd_errors_total{instance="bad", code="DEADLINE_EXCEEDED"}', values: 0+11x20}
      - {series: 'attnd_errors_total{instance="good", code="DEADLINE_EXCEEDED"}', values: 0+9x20}
      - {series: 'attnd_errors_total{instance="good", code="INVALID_ARGUMENT"}', values: 0+500x20}
      - {series: 'attnd_request_seconds_bucket{instance="bad", phase="decode", le="0.05"}', values: 0+980x20}
      - {series: 'attnd_request_seconds_bucket{instance="bad", phase="decode", le="0.07"}', values: 0+1000x20}
      - {series: 'attnd_request_seconds_bucket{instance="bad", phase="decode", le="+Inf"}', values: 0+1000x20}
      - {series: 'attnd_request_seconds_bucket{instance="good", phase="decode", le="0.05"}', values: 0+995x20}
      - {series: 'attnd_request_seconds_bucket{instance="good", phase="decode", le="0.07"}', values: 0+1000x20}
      - {series: 'attnd_request_seconds_bucket{instance="good", phase="decode", le="+Inf"}', values: 0+1000x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="AttndDown", instance="bad"}', value: 1}
          - {labels: '{alertname="AttndDeviceLost", instance="bad"}', value: 1}
          - {labels: '{alertname="AttndRestarted", instance="bad"}', value: 1}
          - {labels: '{alertname="AttndCacheNearlyFull", instance="bad"}', value: 1}
          - {labels: '{alertname="AttndRefusingWork", instance="bad"}', value: 1}
          - {labels: '{alertname="AttndErrors", instance="bad"}', value: 1}
          - {labels: '{alertname="AttndSlowDecode", instance="bad"}', value: 1}
      # Only AttndDeviceLost fires without a delay.
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 0m
        exp_samples:
          - {labels: '{alertname="AttndDeviceLost"}', value: 1}
