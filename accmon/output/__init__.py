"""Everything that is printed or served instead of drawn."""
