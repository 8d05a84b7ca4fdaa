"""The snapshot, its JSON form, and how its values read as text."""
