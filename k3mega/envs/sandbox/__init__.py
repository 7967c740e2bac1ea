"""Where the model's code runs: `bubblewrap` confines it, `shell` is its tool, and `archives` carry files in and out."""
