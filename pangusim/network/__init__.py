"""The scale-out fabric: the time and the queues of one exchange."""
