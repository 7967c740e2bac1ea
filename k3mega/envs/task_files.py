"""Tasks from the user's files, in any container that `k3mega prepare` reads."""

from collections.abc import Callable

from k3mega.base.errors import UserError
from k3mega.chat.conversation import BadConversationError, Options
from k3mega.chat.shapes import from_json, read_conversation
from k3mega.envs.environment import Task


def _problem_with(task: Task) -> str | None:
    prompt = task.get("prompt")
    if isinstance(prompt, list):
        try:
            if read_conversation({"messages": prompt}, Options()).messages[-1].role == "assistant":
                return "its `prompt` ends with a reply"
        except BadConversationError as error:
            return str(error)
    elif not (isinstance(prompt, str) and prompt.strip()):
        return "it has no `prompt`, as text or as a list of messages"
    if isinstance(budget := task.get("budget"), str):  # as a CSV file has it
        try:
            budget = task["budget"] = from_json(budget) if budget else None
        except ValueError:
            return "its `budget` is not a number"
    if not (budget is None or (isinstance(budget, int | float) and budget > 0)):
        return "its `budget` is not a number above 0"
    return None


def read_tasks(path: str, problem_with: Callable[[Task], str | None]) -> list[Task]:
    """Each has a `prompt`, and an `id` of its own. One that has none gets its place in the file, from 1."""
    from k3mega.data.reading.inputs import find_files
    from k3mega.data.reading.options import ReadOptions
    from k3mega.data.reading.records import BadRecordError, fields_of, read_records
    from k3mega.data.reading.survey import survey

    options, files, tasks = ReadOptions(field="prompt", tasks=True), find_files([path]), dict[str, Task]()
    for file, reading in zip(files, survey(files, options), strict=True):
        for record, _ in read_records(file, reading, options) if reading.format else ():
            try:
                task = fields_of(record, str(file), reading.encoding, wanted="prompt")
            except BadRecordError as error:
                raise UserError(f"{file}, {error.cause}.") from None
            name = str(len(tasks) + 1 if task.get("id") in (None, "") else task["id"])
            repeated = f"an earlier task has the id {name[:60]}" * (name in tasks)
            if problem := _problem_with(task) or problem_with(task) or repeated:
                raise UserError(f"{file}, {record.place}: {problem}.")
            tasks[name] = task | {"id": name}
    if not tasks:
        raise UserError(f"{path} holds no task. Give JSON Lines, each with a `prompt`.")
    return list(tasks.values())
