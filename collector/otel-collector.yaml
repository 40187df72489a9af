# Takes OTLP on both protocols; sends metrics to Prometheus and traces to a trace store.
# It keeps no state, so a gateway can have any number of replicas.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-localhost}:4317
        keepalive:
          server_parameters:
            max_connection_age: 5m # so that clients spread over replicas added later
      http:
        endpoint: ${env:LISTEN_HOST:-localhost}:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

  # Gives series the names and labels that they have on a process's own Prometheus page.
  transform/prometheus_names:
    error_mode: ignore
    metric_statements:
      # Prometheus would keep these on target_info alone. A point's own value wins.
      - conditions:
          - scope.name == "otel_llmstats"
        statements:
          - set(datapoint.attributes["service.name"], resource.attributes["service.name"]) where resource.attributes["service.name"] != nil and datapoint.attributes["service.name"] == nil
          - set(datapoint.attributes["job_arn"], resource.attributes["job_arn"]) where resource.attributes["job_arn"] != nil and datapoint.attributes["job_arn"] == nil
          - set(datapoint.attributes["job_id"], resource.attributes["job_id"]) where resource.attributes["job_id"] != nil and datapoint.attributes["job_id"] == nil
          - set(datapoint.attributes["device_pool"], resource.attributes["device_pool"]) where resource.attributes["device_pool"] != nil and datapoint.attributes["device_pool"] == nil
          - set(datapoint.attributes["device_pool_id"], resource.attributes["device_pool_id"]) where resource.attributes["device_pool_id"] != nil and datapoint.attributes["device_pool_id"] == nil
          - set(datapoint.attributes["device_name"], resource.attributes["device_name"]) where resource.attributes["device_name"] != nil and datapoint.attributes["device_name"] == nil
          - set(datapoint.attributes["rank"], resource.attributes["rank"]) where resource.attributes["rank"] != nil and datapoint.attributes["rank"] == nil
      # Prometheus would add _ratio to these gauges' names; the Python exporter does not.
      - conditions:
          - scope.name == "otel_llmstats"
        statements:
          - set(metric.unit, "") where metric.unit == "1"

  batch:
    timeout: 1s
    send_batch_size: 1024
    send_batch_max_size: 2048 # a histogram's point is some 50 samples

exporters:
  otlp_http/metrics:
    endpoint: ${env:METRICS_URL}
  otlp_http/traces:
    endpoint: ${env:TRACES_URL}

extensions:
  health_check:
    endpoint: ${env:LISTEN_HOST:-localhost}:13133

service:
  extensions: [health_check]
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, transform/prometheus_names, batch]
      exporters: [otlp_http/metrics]
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_http/traces]
