"""How evenly tokens are spread over the experts."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from k3mega.train.trainer import Callback, Metrics, Trainer

WINDOW = 20


class ExpertLoad(Callback):
    """Reports the worst layer, for this step and over the last 20 since the ranks started."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        model = trainer.model
        layers = model.architecture.moe_layers
        self._shape = (len(layers), model.architecture.moe.experts)
        own = [layer for stage in model.stages for layer in stage.layer_numbers if layer in layers]
        self._routers = dict(zip(map(layers.index, own), model.routers, strict=True))
        self._recent: deque[Tensor] = deque(maxlen=WINDOW)

    def after_step(self, metrics: Metrics) -> None:
        if not self._shape[0]:
            return
        load = torch.zeros(self._shape, dtype=torch.int64, device=self.trainer.model.device)
        for row, router in self._routers.items():
            load[row] = router.load
        dist.all_reduce(load)
        self._recent.append(load.cpu().double())
        for suffix, counts in (
            ("", self._recent[-1]),
            (f"_{WINDOW}", torch.stack(list(self._recent)).sum(0)),
        ):
            metrics[f"max_expert_load{suffix}"] = (counts.amax(1) / counts.mean(1)).max().item()
            metrics[f"dead_experts{suffix}"] = int((counts == 0).sum())
