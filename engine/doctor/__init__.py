"""`ithaca doctor` finds out what a job's machines are, how fast they run, and what is wrong with them."""
