apiVersion: 1

providers:
  - name: llmstats
    type: file
    folder: LLM stats
    options:
      path: /etc/llmstats/dashboards
