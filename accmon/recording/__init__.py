"""The SQLite file that snapshots are kept in."""
