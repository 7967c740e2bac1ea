"""The `k3mega` program. Commands import torch only once their arguments are checked."""
