"""What is measured about a run and where it goes: `metrics.jsonl`, MLflow, and comparing runs."""
