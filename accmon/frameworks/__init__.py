"""The user's Python environment, and what its frameworks are built for and can do."""
