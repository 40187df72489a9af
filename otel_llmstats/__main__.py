from otel_llmstats.cli import main

raise SystemExit(main())
