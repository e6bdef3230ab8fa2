"""How options are declared, and read from flags and YAML."""
