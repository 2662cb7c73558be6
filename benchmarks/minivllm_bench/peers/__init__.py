"""Other engines, each driven by the loop that drives ours. None is a dependency."""
