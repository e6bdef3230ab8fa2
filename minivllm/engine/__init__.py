"""The engine's front end: text and validation on the way in, text and metrics on the way out."""
