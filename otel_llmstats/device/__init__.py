"""Access to accelerators: the backend interface, event pools, the poller and gauges."""
