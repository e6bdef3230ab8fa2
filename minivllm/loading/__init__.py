"""From a checkpoint's files to a model with its weights in place."""
