"""What is wrong with a job: a `JobWindow` gathers a `RuleInput`, which the `rules` judge."""
