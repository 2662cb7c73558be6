"""Records in; tables out."""
