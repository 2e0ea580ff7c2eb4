"""The chaos run. See docs/chaos.md."""
