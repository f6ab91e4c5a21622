"""What the tasks that predict masks and boxes share."""
