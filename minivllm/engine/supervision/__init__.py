"""Runs EngineCore in other processes: starts, watches and restarts it, and balances replicas."""
