"""Images, audio and embeddings in prompts, converted to the MediaItems that the core takes."""
