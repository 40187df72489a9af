# docker compose -f collector/compose.yaml up -d, then open http://localhost:3000.
name: llmstats

services:
  collector:
    image: ghcr.io/open-telemetry/opentelemetry-collector-releases/opentelemetry-collector-contrib:0.159.0
    command: [--config=/etc/llmstats/otel-collector.yaml]
    environment:
      LISTEN_HOST: 0.0.0.0 # inside the container
      METRICS_URL: http://prometheus:9090/api/v1/otlp
      TRACES_URL: http://jaeger:4318
      GOMEMLIMIT: 400MiB
    mem_limit: 512m
    volumes:
      - ./otel-collector.yaml:/etc/llmstats/otel-collector.yaml:ro
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    depends_on: [prometheus, jaeger]
    restart: unless-stopped

  prometheus:
    image: quay.io/prometheus/prometheus:v3.13.1
    command:
      - --config.file=/etc/llmstats/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage,otlp-deltatocumulative
    volumes:
      - ./prometheus:/etc/llmstats:ro
      - metrics:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

  # With no configuration it keeps the latest 100,000 traces, in memory.
  jaeger:
    image: quay.io/jaegertracing/jaeger:2.19.0
    ports:
      - 127.0.0.1:16686:16686
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:13.1.0
    environment:
      # Grafana ignores an empty variable, so without a password there is no administrator.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: ${GRAFANA_ADMIN_PASSWORD:+false}
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:-}
    volumes:
      - ./grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/llmstats/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [prometheus, jaeger]
    restart: unless-stopped

volumes:
  metrics:
  grafana:
