"""The size of a model, and how each phase spreads it over ranks."""

from typing import Any

from k3mega.config.counts import active_parameters, total_parameters
from k3mega.config.curriculum import Phase, steps_left
from k3mega.config.schema import Config
from k3mega.config.stages import describe_stages


def plan(config: Config, phases: tuple[Phase, ...]) -> dict[str, Any]:
    return {
        "parameters": {"total": total_parameters(config.model), "active": active_parameters(config.model)},
        "phases": [
            {
                "name": phase.name,
                "seq_len": phase.seq_len,
                "tokens": phase.end - phase.start,
                "steps": steps_left((phase,), phase.start),
                "gpus": phase.layout.ranks,
                "layout": str(phase.layout),
                "stages": describe_stages(phase.layout.stages, phase.layout.pp),
            }
            for phase in phases
        ],
    }


def describe(result: dict[str, Any]) -> str:
    parameters = result["parameters"]
    lines = [f"Parameters, without MTP: {parameters['total']:,} in all, {parameters['active']:,} active."]
    for phase in result["phases"]:
        lines.append(
            f"Phase {phase['name']}: {phase['tokens']:,} tokens in {phase['steps']:,} steps, "
            f"{phase['seq_len']:,} to a sequence, on {phase['layout']}."
        )
        lines += [f"  {line}" for line in phase["stages"]]
    return "\n".join(lines)
