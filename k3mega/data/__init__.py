"""From text files to examples: preparing, the held-out split, the order and the mixture."""
