"""The snapshot: its records, their JSON form, and the cleaning of outside text."""
