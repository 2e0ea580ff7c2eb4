"""Building messages, and publishing them without ever waiting long."""
