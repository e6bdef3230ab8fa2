"""Deciding what each step computes, and which KV blocks it uses. Imports no torch."""
