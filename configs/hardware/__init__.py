"""What the planner knows of each kind of machine."""
