"""`env=prompts`: one question, and an answer that is matched, checked as mathematics, judged, or scored by the user."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from k3mega.base.errors import UserError
from k3mega.base.targets import import_extra, import_target
from k3mega.config.rl import EnvSettings
from k3mega.envs import toy
from k3mega.envs.agent import Agent
from k3mega.envs.environment import Environment, Message, Outcome, Task, saying
from k3mega.envs.judge import Judge
from k3mega.envs.task_files import read_tasks


def _accepted(task: Task) -> list[str]:
    answers = task["answer"] if isinstance(task["answer"], list) else [task["answer"]]
    return [str(int(x) if isinstance(x, float) and x.is_integer() else x).strip() for x in answers]


def _exact(answer: str, task: Task) -> float:
    return float(answer.strip() in _accepted(task))


def _math(answer: str, task: Task) -> float:
    """It limits its own time with a signal, and so works only on the main thread, where workers call it."""
    from math_verify import parse, verify

    given = parse(answer)
    expected = (x if "$" in x or "\\boxed" in x else f"${x}$" for x in _accepted(task))
    return float(any(verify(parse(each), given) for each in expected))


def _lacks_an_answer(task: Task) -> str | None:
    answers = task["answer"] if isinstance(task.get("answer"), list) else [task.get("answer")]
    is_sound = answers and all(isinstance(x, str | int | float) and str(x).strip() for x in answers)
    return None if is_sound else "it has no `answer`, as text, a number or a list of those"


class Prompts(Environment):
    def __init__(self, settings: EnvSettings, folders: Sequence[str] = ()) -> None:
        self._settings = settings
        self._score: Callable[..., Any] = {"exact": _exact, "math": _math}.get(settings.reward, lambda *_: 0.0)
        if settings.reward == "math":
            import_extra("math_verify", "math", "env.reward=math")
        if ":" in settings.reward:
            self._score = import_target("env.reward", settings.reward, folders, "function")
            try:
                inspect.signature(self._score).bind("answer", {})
            except TypeError:
                raise UserError(f"env.reward={settings.reward} must be a function of (answer, task).") from None

    def tasks(self) -> Sequence[Task]:
        if not self._settings.tasks:
            return toy.prompt_tasks(self._settings.names or ("rev",))
        needs_answers = self._settings.reward in ("exact", "math")
        return read_tasks(self._settings.tasks, _lacks_an_answer if needs_answers else lambda _: None)

    async def play(self, task: Task, agent: Agent) -> float:
        reward = self._score(await agent.run(task["prompt"]), task)
        return await reward if inspect.isawaitable(reward) else reward

    def solution(self, task: Task) -> list[Message] | None:
        if _lacks_an_answer(task):
            return None
        answer = _accepted(task)[0]
        return [saying(f"${answer}$" if self._settings.reward == "math" and "$" not in answer else answer)]


class JudgedPrompts(Prompts):
    def __init__(self, settings: EnvSettings) -> None:
        super().__init__(settings)
        if not settings.judge.url:
            raise UserError("env.reward=judge needs an endpoint. Add env.judge.url=URL.")
        self._judge = Judge(**settings.judge.model_dump())

    async def score_group(self, task: Task, outcomes: list[Outcome]) -> Sequence[float]:
        """A task's own `answer` takes part too, so that a lone episode has a rival."""
        answers = [each.answer for each in outcomes] + ([] if _lacks_an_answer(task) else _accepted(task)[:1])
        return (await self._judge.win_rates(task["prompt"], answers, task.get("rubric")))[: len(outcomes)]
