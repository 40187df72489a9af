# Processes that export with OTEL_LLMSTATS_EXPORT=prometheus, for example:
# - targets: [gpu-1.example.com:9464]
[]
