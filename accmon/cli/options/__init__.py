"""The options, by subject. All of their names are public."""
