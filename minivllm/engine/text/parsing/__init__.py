"""Reasoning and tool calls: how a model writes them, and how they are read from its text."""
