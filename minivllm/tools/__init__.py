"""Commands that measure and check: `bench`, `verify` and `check-gpu`."""
