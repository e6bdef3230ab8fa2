"""From a request's structured output options to a checked grammar, which the core enforces."""
