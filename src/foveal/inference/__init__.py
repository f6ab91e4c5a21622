"""Loading, evaluation, prediction and export, for any task."""
