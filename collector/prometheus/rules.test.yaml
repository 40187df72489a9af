# promtool test rules rules.test.yaml. Samples are a minute apart.
rule_files: [rules.yaml]

tests:
  - name: a fifth of requests miss both thresholds
    interval: 1m
    input_series:
      - series: gen_ai_server_time_to_first_token_seconds_count{gen_ai_request_model="llama"}
        values: 0+100x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="llama", le="1"}
        values: 0+80x30
      - series: gen_ai_server_time_per_output_token_seconds_count{gen_ai_request_model="llama"}
        values: 0+100x30
      - series: gen_ai_server_time_per_output_token_seconds_bucket{gen_ai_request_model="llama", le="0.1"}
        values: 0+80x30
    alert_rule_test:
      - alertname: LLMStatsLatencyBudgetFastBurn
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, gen_ai_request_model: llama, objective: ttft}
            exp_annotations:
              summary: 20% of the last hour's requests to llama missed the ttft objective.
          - exp_labels: {severity: critical, gen_ai_request_model: llama, objective: tpot}
            exp_annotations:
              summary: 20% of the last hour's requests to llama missed the tpot objective.

  - name: a tenth miss, which burns the budget slowly
    interval: 1m
    input_series:
      - series: gen_ai_server_time_to_first_token_seconds_count{gen_ai_request_model="llama"}
        values: 0+100x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="llama", le="1.0"}
        values: 0+90x30
      - series: gen_ai_server_time_per_output_token_seconds_count{gen_ai_request_model="llama"}
        values: 0+100x30
      - series: gen_ai_server_time_per_output_token_seconds_bucket{gen_ai_request_model="llama", le="0.1"}
        values: 0+90x30
    alert_rule_test:
      - {alertname: LLMStatsLatencyBudgetFastBurn, eval_time: 30m}
      - alertname: LLMStatsLatencyBudgetSlowBurn
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: llama, objective: ttft}
            exp_annotations:
              summary: 10% of the last six hours' requests to llama missed the ttft objective.
          - exp_labels: {severity: warning, gen_ai_request_model: llama, objective: tpot}
            exp_annotations:
              summary: 10% of the last six hours' requests to llama missed the tpot objective.

  - name: few miss, or the misses are over, or they are a quiet service's cold start
    interval: 1m
    input_series:
      - series: gen_ai_server_time_to_first_token_seconds_count{service_name="few"}
        values: 0+100x60
      - series: gen_ai_server_time_to_first_token_seconds_bucket{service_name="few", le="1"}
        values: 0+95x60
      - series: gen_ai_server_time_per_output_token_seconds_count{service_name="few"}
        values: 0+100x60
      - series: gen_ai_server_time_per_output_token_seconds_bucket{service_name="few", le="0.1"}
        values: 0+95x60
      - series: gen_ai_server_time_to_first_token_seconds_count{service_name="over"}
        values: 0+100x60
      - series: gen_ai_server_time_to_first_token_seconds_bucket{service_name="over", le="1"}
        values: 0+0x15 100+100x44
      - series: gen_ai_server_time_to_first_token_seconds_count{service_name="quiet"}
        values: 0+0x35 1+0x20 2+0x3
      - series: gen_ai_server_time_to_first_token_seconds_bucket{service_name="quiet", le="1"}
        values: 0+0x60
    alert_rule_test:
      - {alertname: LLMStatsLatencyBudgetFastBurn, eval_time: 60m}
      - {alertname: LLMStatsLatencyBudgetSlowBurn, eval_time: 60m}

  - name: errors fire the alert; a few do not, nor do clients that leave
    interval: 1m
    input_series:
      - series: gen_ai_server_request_duration_seconds_count{gen_ai_request_model="bad", llmstats_outcome="ok"}
        values: 0+90x15
      - series: gen_ai_server_request_duration_seconds_count{gen_ai_request_model="bad", llmstats_outcome="error"}
        values: 0+10x15
      - series: gen_ai_server_request_duration_seconds_count{gen_ai_request_model="good", llmstats_outcome="ok"}
        values: 0+60x15
      - series: gen_ai_server_request_duration_seconds_count{gen_ai_request_model="good", llmstats_outcome="cancelled"}
        values: 0+36x15
      - series: gen_ai_server_request_duration_seconds_count{gen_ai_request_model="good", llmstats_outcome="error"}
        values: 0+4x15
    alert_rule_test:
      - {alertname: LLMStatsErrorRate, eval_time: 3m}
      - alertname: LLMStatsErrorRate
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, gen_ai_request_model: bad}
            exp_annotations: {summary: 10% of requests to bad are failing.}

  - name: a first burst of errors counts, unless the process itself is new to us
    interval: 1m
    input_series:
      - series: llmstats_dropped_total{instance="known"}
        values: 0+0x10
      - series: gen_ai_server_request_duration_seconds_count{instance="known", service_name="known", llmstats_outcome="error"}
        values: _x8 30 30 30
      - series: llmstats_dropped_total{instance="new"}
        values: _x8 0 0 0
      - series: gen_ai_server_request_duration_seconds_count{instance="new", service_name="new", llmstats_outcome="error"}
        values: _x8 9000 9000 9000
    promql_expr_test:
      - expr: llmstats:requests:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'llmstats:requests:rate5m{service_name="known", llmstats_outcome="error"}', value: 0.1}
          - {labels: 'llmstats:requests:rate5m{service_name="new", llmstats_outcome="error"}', value: 0}

  - name: recompiles that go on are a storm; a warm-up and first compiles are not
    interval: 1m
    input_series:
      - series: llmstats_compile_duration_seconds_count{service_name="storm", llmstats_compile_recompile="true"}
        values: 0+2x30
      - series: llmstats_compile_duration_seconds_count{service_name="warm", llmstats_compile_recompile="true"}
        values: 0 10 20 30+0x27
      - series: llmstats_compile_duration_seconds_count{service_name="warm", llmstats_compile_recompile="false"}
        values: 0+2x30
    alert_rule_test:
      - {alertname: LLMStatsRecompileStorm, eval_time: 12m}
      - alertname: LLMStatsRecompileStorm
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, service_name: storm}
            exp_annotations: {summary: "storm keeps recompiling: 20 times in ten minutes."}

  - name: one pool of three is slow, beside an idle one
    interval: 1m
    input_series:
      - series: gen_ai_server_time_per_output_token_seconds_sum{gen_ai_request_model="llama", device_pool="a"}
        values: 0+1x20
      - series: gen_ai_server_time_per_output_token_seconds_sum{gen_ai_request_model="llama", device_pool="b"}
        values: 0+2x20
      - series: gen_ai_server_time_per_output_token_seconds_sum{gen_ai_request_model="llama", device_pool="c"}
        values: 0+3x20
      - series: gen_ai_server_time_per_output_token_seconds_sum{gen_ai_request_model="llama", device_pool="idle"}
        values: 5+0x20
      - series: gen_ai_server_time_per_output_token_seconds_count{gen_ai_request_model="llama", device_pool="a"}
        values: 0+50x20
      - series: gen_ai_server_time_per_output_token_seconds_count{gen_ai_request_model="llama", device_pool="b"}
        values: 0+50x20
      - series: gen_ai_server_time_per_output_token_seconds_count{gen_ai_request_model="llama", device_pool="c"}
        values: 0+50x20
      - series: gen_ai_server_time_per_output_token_seconds_count{gen_ai_request_model="llama", device_pool="idle"}
        values: 50+0x20
    alert_rule_test:
      - alertname: LLMStatsPoolSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: llama, device_pool: c}
            exp_annotations:
              summary: Pool c takes 2.0 times as long per token of llama as the other pools.

  - name: a pool of slower devices is not a slow pool
    interval: 1m
    input_series:
      - series: gen_ai_server_time_per_output_token_seconds_sum{device_pool="a", device_name="H100"}
        values: 0+1x20
      - series: gen_ai_server_time_per_output_token_seconds_sum{device_pool="b", device_name="T4"}
        values: 0+9x20
      - series: gen_ai_server_time_per_output_token_seconds_count{device_pool="a", device_name="H100"}
        values: 0+50x20
      - series: gen_ai_server_time_per_output_token_seconds_count{device_pool="b", device_name="T4"}
        values: 0+50x20
    alert_rule_test:
      - {alertname: LLMStatsPoolSlow, eval_time: 20m}

  - name: a drop fires the alert, which ends by itself
    interval: 1m
    input_series:
      - series: llmstats_dropped_total{service_name="chat", llmstats_drop_reason="queue_full"}
        values: 0+0x4 7+0x20
    alert_rule_test:
      - {alertname: LLMStatsTelemetryDropped, eval_time: 4m}
      - alertname: LLMStatsTelemetryDropped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, service_name: chat, llmstats_drop_reason: queue_full}
            exp_annotations: {summary: chat is dropping telemetry (queue_full).}
      - {alertname: LLMStatsTelemetryDropped, eval_time: 20m}

  - name: so does a drop before a process's first sample
    interval: 1m
    input_series:
      - series: llmstats_dropped_total{service_name="chat", llmstats_drop_reason="queue_full"}
        values: 7+0x20
    alert_rule_test:
      - alertname: LLMStatsTelemetryDropped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, service_name: chat, llmstats_drop_reason: queue_full}
            exp_annotations: {summary: chat is dropping telemetry (queue_full).}
      - {alertname: LLMStatsTelemetryDropped, eval_time: 20m}

  - name: a service falls silent, another only restarts, and in the end nothing reports
    interval: 1m
    input_series:
      - series: llmstats_dropped_total{service_name="gone"}
        values: 0+0x5
      - series: llmstats_dropped_total{service_name="restarted", instance="first"}
        values: 0+0x5
      - series: llmstats_dropped_total{service_name="restarted", instance="second"}
        values: _x7 0+0x23
    alert_rule_test:
      - {alertname: LLMStatsServiceSilent, eval_time: 12m}
      - alertname: LLMStatsServiceSilent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, service_name: gone}
            exp_annotations: {summary: gone has stopped reporting.}
      - {alertname: LLMStatsNoTelemetry, eval_time: 30m}
      - alertname: LLMStatsNoTelemetry
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: No process is reporting.}
