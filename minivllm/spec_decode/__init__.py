"""Speculative decoding: a proposer drafts the next tokens, and one step verifies them all."""
