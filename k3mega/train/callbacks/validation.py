"""Loss on held-out documents, now and then and at the end of each phase."""

from k3mega.inference.validation import mean_loss, position_losses
from k3mega.train.trainer import Callback, Metrics


class Validation(Callback):
    def after_step(self, metrics: Metrics) -> None:
        trainer, settings = self.trainer, self.trainer.config.eval
        if not (trainer.phase_is_over or (settings.every and metrics["step"] % settings.every == 0)):
            return
        losses = {
            name: mean_loss(position_losses(trainer.model, stream.split, trainer.phase.seq_len, settings.tokens))
            for name, stream in trainer.mixture.streams.items()
        }
        metrics["val_loss"] = sum(trainer.phase.weights[name] * loss for name, loss in losses.items())
        if len(losses) > 1:
            metrics.update({f"val_loss/{name}": loss for name, loss in losses.items()})
