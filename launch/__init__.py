"""One thin script per command."""
