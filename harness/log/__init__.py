"""What is stored: values, events, their envelope, and the one writer of a run's log."""
