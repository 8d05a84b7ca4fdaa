"""What limits a job: `readings.py` has what the rule is given, and `rule.py` the rule."""
