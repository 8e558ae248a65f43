"""Fast paths and runtime settings. They change a network's speed, but not its definition."""
