"""The web UI, the health check endpoint and the Prometheus metrics."""
