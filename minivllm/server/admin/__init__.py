"""Routes for operators: status and metrics, sleep and weight updates, adapters, the dashboard."""
