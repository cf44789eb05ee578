"""Pipeline schedules: each rank's order of actions, compiled into a table and timed."""
