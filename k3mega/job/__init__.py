"""From settings to a running job, one way: settings, checks, ranks, parts, and then the loop."""
