# kubectl apply -k collector: a Collector gateway with the configuration that compose.yaml uses.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llmstats
resources:
  - kubernetes/gateway.yaml
configMapGenerator:
  - name: gateway-config
    files: [otel-collector.yaml]
  - name: gateway-backends
    literals:
      # Set these two to your own. Prometheus needs --web.enable-otlp-receiver.
      - METRICS_URL=http://prometheus.monitoring:9090/api/v1/otlp
      - TRACES_URL=http://jaeger.monitoring:4318
