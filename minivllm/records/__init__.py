"""The JSON records that commands write and read."""
