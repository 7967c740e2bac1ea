"""Looking at a machine or a run from outside: the doctor, benchmarks, comparisons and a step's documents."""
