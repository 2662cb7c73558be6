"""The driver's side of a divided model, and the client of a shared KV store."""
