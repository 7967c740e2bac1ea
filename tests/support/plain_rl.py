"""RL's losses, one token at a time, as the Kimi K2.5 report and DeepSeekMath write them."""

import math
import statistics

import torch


def _reward(episode, settings, budget):
    length = episode.tokens if episode.tools else episode.thinking_tokens
    return -1 if budget and length > settings.efforts[episode.group.effort] * budget else episode.reward


def plain_loss(groups, log_probs, settings, budget=None):
    """`log_probs` gives the trainer's for each sampled token, in order."""
    gain, episodes = 0, [episode for group in groups for episode in group.episodes]
    for episode in episodes:
        rewards = [_reward(each, settings, budget) for each in episode.group.episodes]
        advantage = _reward(episode, settings, budget) - statistics.fmean(rewards)
        for _, old, _ in (token for segment in episode.segments for token in segment.sampled):
            new = next(log_probs)
            ratio = torch.exp(new - old)
            if settings.objective == "grpo":
                scaled = advantage / (statistics.stdev(rewards) + 1e-4)
                clipped = ratio.clamp(1 - settings.clip[0], 1 + settings.clip[1])
                gain = gain + min(ratio * scaled, clipped * scaled) / episode.tokens / len(episodes)
                continue
            if settings.mask == "ratio":
                is_inside = settings.ratio_bounds[0] <= ratio <= settings.ratio_bounds[1]
            else:
                is_inside = abs(new.exp() - math.exp(old)) <= settings.largest_gap
            own = (ratio * advantage if is_inside else 0) - settings.tau * torch.log(ratio) ** 2
            gain = gain + own / sum(each.tokens for each in episodes)
    return -gain
