"""What differs between PostgreSQL, MySQL and SQLite: connections, the clock, columns."""
