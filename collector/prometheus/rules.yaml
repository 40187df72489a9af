# llmstats_dropped_total is exported from a process's start, zeros included, so it also serves as
# the sign that a process is reporting.

groups:
  - name: llmstats.objectives
    interval: 1m # the `* 60` in the alerts counts on this
    rules:
      - record: llmstats:objective_requests:rate5m
        labels: {objective: ttft}
        expr: |
          sum by (service_name, gen_ai_request_model, device_pool, device_pool_id) (
            rate(gen_ai_server_time_to_first_token_seconds_count[5m]))

      - record: llmstats:objective_requests:rate5m
        labels: {objective: tpot}
        expr: |
          sum by (service_name, gen_ai_request_model, device_pool, device_pool_id) (
            rate(gen_ai_server_time_per_output_token_seconds_count[5m]))

      # The thresholds, in seconds. Each must be one of its histogram's boundaries; a whole
      # number is spelled both 1 and 1.0.
      - record: llmstats:objective_met:rate5m
        labels: {objective: ttft}
        expr: |
          sum by (service_name, gen_ai_request_model, device_pool, device_pool_id) (
            rate(gen_ai_server_time_to_first_token_seconds_bucket{le=~"1|1\\.0"}[5m]))

      - record: llmstats:objective_met:rate5m
        labels: {objective: tpot}
        expr: |
          sum by (service_name, gen_ai_request_model, device_pool, device_pool_id) (
            rate(gen_ai_server_time_per_output_token_seconds_bucket{le="0.1"}[5m]))

      - record: llmstats:objective_missed:rate5m
        expr: llmstats:objective_requests:rate5m - llmstats:objective_met:rate5m

      # 99% of requests should meet each threshold, so the budget is 0.01. Ten misses are needed,
      # or one cold start on a quiet service would page someone.
      - alert: LLMStatsLatencyBudgetFastBurn
        expr: |
          sum_over_time(llmstats:objective_missed:rate5m[1h])
            / sum_over_time(llmstats:objective_requests:rate5m[1h]) > 14.4 * 0.01
          and llmstats:objective_missed:rate5m / llmstats:objective_requests:rate5m > 14.4 * 0.01
          and sum_over_time(llmstats:objective_missed:rate5m[1h]) * 60 >= 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the last hour's requests to
            {{ $labels.gen_ai_request_model }} missed the {{ $labels.objective }} objective.

      - alert: LLMStatsLatencyBudgetSlowBurn
        expr: |
          sum_over_time(llmstats:objective_missed:rate5m[6h])
            / sum_over_time(llmstats:objective_requests:rate5m[6h]) > 6 * 0.01
          and sum_over_time(llmstats:objective_missed:rate5m[30m])
            / sum_over_time(llmstats:objective_requests:rate5m[30m]) > 6 * 0.01
          and sum_over_time(llmstats:objective_missed:rate5m[6h]) * 60 >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the last six hours' requests to
            {{ $labels.gen_ai_request_model }} missed the {{ $labels.objective }} objective.

  - name: llmstats.health
    rules:
      # rate() misses what a series holds at its first sample, such as a first burst of errors.
      # So one that appeared within the window, in a process already reporting, counts in full.
      - record: llmstats:requests:rate5m
        expr: |
          sum by (service_name, gen_ai_request_model, device_pool, device_pool_id, llmstats_outcome) (
            (gen_ai_server_request_duration_seconds_count
              unless gen_ai_server_request_duration_seconds_count offset 5m
              and on (job, instance) llmstats_dropped_total offset 5m) / 300
            or rate(gen_ai_server_request_duration_seconds_count[5m]))

      - alert: LLMStatsErrorRate
        expr: |
          sum without (llmstats_outcome) (llmstats:requests:rate5m{llmstats_outcome="error"})
            / sum without (llmstats_outcome) (llmstats:requests:rate5m) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.gen_ai_request_model }}
            are failing.

      # `for` outlasts the window, so the burst of a warm-up passes without an alert.
      - alert: LLMStatsRecompileStorm
        expr: |
          max by (service_name, device_pool, device_pool_id, job_arn, job_id) (
            increase(llmstats_compile_duration_seconds_count{llmstats_compile_recompile="true"}[10m])
          ) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.service_name }} keeps recompiling: {{ $value | printf "%.0f" }} times in
            ten minutes.

      - record: llmstats:time_per_output_token_seconds:mean15m
        expr: |
          sum by (service_name, gen_ai_request_model, device_name, device_pool, device_pool_id) (
            rate(gen_ai_server_time_per_output_token_seconds_sum[15m]))
          / (sum by (service_name, gen_ai_request_model, device_name, device_pool, device_pool_id) (
            rate(gen_ai_server_time_per_output_token_seconds_count[15m])) > 0)

      # Against the mean of the other pools that run the same model on the same kind of device.
      - alert: LLMStatsPoolSlow
        expr: |
          llmstats:time_per_output_token_seconds:mean15m / (
            (sum without (device_pool, device_pool_id) (llmstats:time_per_output_token_seconds:mean15m)
              - ignoring (device_pool, device_pool_id) group_right ()
              llmstats:time_per_output_token_seconds:mean15m)
            / ignoring (device_pool, device_pool_id) group_left ()
            (count without (device_pool, device_pool_id) (llmstats:time_per_output_token_seconds:mean15m) - 1 > 0)
          ) > 1.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pool {{ $labels.device_pool }} takes {{ $value | printf "%.1f" }} times as long per
            token of {{ $labels.gen_ai_request_model }} as the other pools.

      # A process that is new to us counts in full, or drops at its start would go unseen.
      - alert: LLMStatsTelemetryDropped
        expr: |
          sum by (service_name, device_pool, device_pool_id, llmstats_drop_reason) (
            llmstats_dropped_total unless llmstats_dropped_total offset 10m
            or increase(llmstats_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.service_name }} is dropping telemetry ({{ $labels.llmstats_drop_reason }}).

      - alert: LLMStatsServiceSilent
        expr: |
          group by (service_name, device_pool, device_pool_id) (
            present_over_time(llmstats_dropped_total[1h]))
          unless group by (service_name, device_pool, device_pool_id) (llmstats_dropped_total)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service_name }} has stopped reporting."

      - alert: LLMStatsNoTelemetry
        expr: absent(llmstats_dropped_total)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No process is reporting.
