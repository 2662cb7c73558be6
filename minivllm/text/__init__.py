"""Between text and token ids: templates, incremental decoding and stop strings."""
