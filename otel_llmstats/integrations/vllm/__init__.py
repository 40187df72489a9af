"""vLLM, as its frontend sees it: `AsyncLLM` and the server, and the offline `LLM`."""
