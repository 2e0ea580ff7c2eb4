"""The sweeper and its duties. Every worker and beat has one."""
