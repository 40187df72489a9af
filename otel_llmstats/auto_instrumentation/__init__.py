"""The ways in that need no code: `run`'s start-up hook, and opentelemetry-instrument."""
