"""What lies under --data, listed once for every layout and task."""
