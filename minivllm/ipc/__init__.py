"""What all our processes share: how they are started, watched and spoken to."""
