"""Pipeline schedules: each rank's order of actions, compiled into arrays and timed."""
