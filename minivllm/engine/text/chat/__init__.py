"""From a client's conversation to a prompt, with any chat template and without losing text."""
