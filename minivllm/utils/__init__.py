"""Files, logging, progress and options. Nothing here knows about inference."""
