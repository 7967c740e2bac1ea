# The baseline of a sweep.
