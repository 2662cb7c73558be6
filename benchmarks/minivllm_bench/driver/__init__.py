"""The timing loop. Standard library only, since peers run it in their own environments."""
