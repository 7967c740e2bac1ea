"""A callback that copies each step's metrics to TensorBoard, which must be installed.

python examples/tensorboard_callback.py run.dir=runs/board
"""

import sys
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from k3mega import api


class TensorBoard(api.Callback):
    first_rank_only = True

    def __init__(self, folder: str = "tensorboard") -> None:
        self.folder = folder

    def start(self) -> None:
        # After a crash, the steps past the checkpoint run again. `purge_step` hides their old points.
        self.writer = SummaryWriter(self.run.folder / self.folder, purge_step=self.run.steps_done + 1)

    def after_step(self, metrics: dict[str, Any]) -> None:
        for key, value in metrics.items():
            if isinstance(value, int | float):
                self.writer.add_scalar(key, value, metrics["step"])

    def close(self) -> None:
        self.writer.close()


if __name__ == "__main__":
    api.train(sys.argv[1:], callbacks=[TensorBoard()])
