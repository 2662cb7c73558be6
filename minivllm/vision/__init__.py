"""Images in prompts: reading them safely, and turning them into embeddings."""
