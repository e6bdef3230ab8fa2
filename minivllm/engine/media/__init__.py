"""Images and embeddings in prompts: from what a caller gives to the items that the core takes."""
