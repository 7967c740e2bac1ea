"""What an agent acts in, and how that is scored. It does not import torch.

environment   what an environment is, and `agent` the loop of replies and tool calls
registry      from settings to environments
sandbox/      where the model's code runs
others        one for each `env=`, the judge, and the toy tasks
"""
