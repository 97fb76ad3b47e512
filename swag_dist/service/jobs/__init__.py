"""What a job's driver does: check the plan, hold the run, start workers and follow them."""
