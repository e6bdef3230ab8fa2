"""Speculative decoding: a proposer guesses the next tokens, and one step checks them all."""
