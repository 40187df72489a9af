"""One Prometheus exposition for all the processes of a service."""
