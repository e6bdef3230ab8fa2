"""A file per architecture, the registry that finds them, and the loader that fills them."""
