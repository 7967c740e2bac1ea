"""Starting ranks, and preparing a process to run megatron-core."""
