"""What is allowed, and on which model. Pure decisions."""
