"""`env=browser`: MiniWoB's pages in Chromium. The agent reads a page as text, and the page scores what was done to it.

The agent runs no code of its own there. The browser reaches nothing but the folder of pages.
"""

import shutil
from collections.abc import Sequence
from contextlib import AsyncExitStack
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from k3mega.config.rl import EnvSettings
from k3mega.envs.agent import Agent
from k3mega.envs.environment import Environment, Generated, Task, ToolError
from k3mega.utils.errors import UserError, first_line
from k3mega.utils.targets import import_extra

_SITE = "pages.invalid"
_OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--disable-quic"]
_ACTION_MS = 2000
_LONGEST_TEXT = 10_000
_START = """seed => {
    Math.seedrandom(seed); core.EPISODE_MAX_TIME = 2 ** 31 - 1; core.startEpisodeReal();
    const asked = core.getUtterance(); return asked.utterance ?? asked;
}"""
# A line for each element that can be acted on or has text of its own. An element keeps its number.
_LOOK = r"""() => [...document.querySelectorAll('#wrap *')].flatMap(element => {
    const box = element.getBoundingClientRect(), tag = element.tagName.toLowerCase();
    if (element.closest('#query') || !box.width || !box.height || getComputedStyle(element).visibility == 'hidden')
        return [];
    const own = [...element.childNodes].filter(node => node.nodeType == Node.TEXT_NODE).map(node => node.data);
    const text = own.join(' ').replace(/\s+/g, ' ').trim(), isField = ['input', 'textarea', 'select'].includes(tag);
    if (!text && !isField && element.children.length) return [];
    element.dataset.k3 ??= window.k3Elements = (window.k3Elements ?? 0) + 1;
    const facts = [tag == 'input' ? `input ${element.type}` : tag, text && JSON.stringify(text)];
    if (!text && !isField) facts.push(element.getAttribute('class'));
    if (['checkbox', 'radio'].includes(element.type)) facts.push(element.checked && 'checked');
    else if (isField) facts.push(`value=${JSON.stringify(element.value)}`);
    if (tag == 'select') facts.push(`options=${JSON.stringify([...element.options].map(option => option.label))}`);
    return [`[${element.dataset.k3}] ${facts.filter(Boolean).join(' ')}`];
}).join('\n')"""


class _Tab:
    """One page in the browser. Its public methods are the agent's tools."""

    def __init__(self, page: Any, agent: Agent, failure: type[Exception]) -> None:
        self._page = page
        self._agent = agent
        self._failure = failure

    async def _act(self, element: int, action: str, *arguments: Any, **more: Any) -> str:
        found = self._page.locator(f'[data-k3="{int(element)}"]')
        if await found.count() != 1:
            raise ToolError(f"There is no element {element}.")
        try:
            await getattr(found, action)(*arguments, **more, timeout=_ACTION_MS)
        except self._failure as error:
            raise ToolError(first_line(error)) from None
        if await self._page.evaluate("window.WOB_DONE_GLOBAL ?? true"):  # a link may have left the page
            self._agent.stop()
            return "The page has finished."
        return await self._page.evaluate(_LOOK)

    async def click(self, element: int) -> str:
        """Clicks the element with that number, and shows the page."""
        return await self._act(element, "click")

    async def write(self, element: int, text: str) -> str:
        """Puts text in a field, in place of what it held."""
        if len(text) > _LONGEST_TEXT:
            raise ToolError(f"The text has over {_LONGEST_TEXT} characters.")
        return await self._act(element, "fill", text)

    async def choose(self, element: int, option: str) -> str:
        """Chooses an option of a list."""
        return await self._act(element, "select_option", label=option)

    async def press(self, element: int, key: str) -> str:
        """Presses a key, such as Enter or ArrowDown, on an element."""
        return await self._act(element, "press", key)


class Browser(Environment):
    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._open = AsyncExitStack()
        self._playwright = import_extra("playwright.async_api", "browser", "env=browser")
        if settings.tasks:
            self._root = self._pages = Path(settings.tasks).expanduser().resolve()
        else:
            spec = find_spec("miniwob") or import_extra("miniwob", "browser", "env=browser")
            self._root = Path(str(spec.origin)).with_name("html").resolve()
            self._pages = self._root / "miniwob"

    def tasks(self) -> Sequence[Task]:
        known = sorted(path.stem for path in self._pages.glob("*.html"))
        names = self._settings.names or (known if self._settings.tasks else ["click-button"])
        if not known:
            raise UserError(f"env.tasks={self._settings.tasks} is no folder of .html pages.")
        if unknown := sorted(set(names) - set(known)):
            close = ", ".join(get_close_matches(unknown[0], known, 3, 0))
            raise UserError(f"env.names has {unknown[0]}, which is no page in {self._pages}. Close are: {close}.")

        def task(number: int) -> Task:
            seed, place = divmod(number, len(names))
            return {"id": f"{names[place]}/{seed}", "page": names[place], "seed": seed}

        return Generated(self._settings.size, task)

    async def start(self) -> None:
        if not (program := shutil.which(self._settings.browser)):
            raise UserError(
                f"env=browser finds no {self._settings.browser}. Install it, as with `apt-get install chromium`, or "
                "name it with env.browser=PATH."
            )
        driver = await self._open.enter_async_context(self._playwright.async_playwright())
        self._browser = await driver.chromium.launch(executable_path=program, args=_OFFLINE, handle_sigterm=False)

    async def close(self) -> None:
        await self._open.aclose()

    async def _serve(self, route: Any) -> None:
        url = urlsplit(route.request.url)
        path = (self._root / unquote(url.path).lstrip("/")).resolve()
        is_a_page = url.netloc == _SITE and path.is_relative_to(self._root) and path.is_file()
        await (route.fulfill(path=path) if is_a_page else route.abort())

    async def play(self, task: Task, agent: Agent) -> float:
        async with await self._browser.new_context(accept_downloads=False, service_workers="block") as context:
            await context.route("**/*", self._serve)
            page = await context.new_page()
            path = (self._pages / f"{task['page']}.html").relative_to(self._root)
            await page.goto(f"http://{_SITE}/{quote(str(path))}")
            asked = await page.evaluate(_START, task["seed"])
            tab = _Tab(page, agent, self._playwright.Error)
            await agent.run(f"{asked}\n\n{await page.evaluate(_LOOK)}", [tab.click, tab.write, tab.choose, tab.press])
            return max(0.0, await page.evaluate("window.WOB_RAW_REWARD_GLOBAL ?? 0"))
