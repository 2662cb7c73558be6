"""The work behind `doctor`, `verify`, `build` and `profile`."""
