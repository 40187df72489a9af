"""Builds the Grafana dashboards from the catalogue."""
