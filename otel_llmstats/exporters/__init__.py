"""The OTLP, Prometheus and stderr exporters. Each has its own thread."""
