"""Metrics, the status line, traces and the dashboard's snapshot."""
