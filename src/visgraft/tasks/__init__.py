"""All that differs between kinds of problem. `task` has the interface, and `table` the tasks."""
