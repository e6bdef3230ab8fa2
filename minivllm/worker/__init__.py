"""Running steps on one device."""
