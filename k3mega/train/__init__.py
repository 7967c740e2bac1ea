"""The loop, one step, and the callbacks around a step."""
