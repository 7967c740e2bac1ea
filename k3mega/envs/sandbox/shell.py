"""The agent's shell. Each command has a new bash, which takes up the last one's folder, variables and functions.

So they outlast an `exit` or a time-out. Background processes go on between commands.
"""

import shlex

from k3mega.envs.environment import Tool, ToolError
from k3mega.envs.sandbox.bubblewrap import Sandbox

_LONGEST_COMMAND = 1 << 20
_RESUMING = r"""
. /run/state 2>/dev/null
k3_save() {
    { set +euxv; trap - ERR DEBUG; } 2>/dev/null
    local IFS=$' \t\n' k3_name
    {
        for k3_name in $(compgen -v); do
            case $k3_name in BASH*|EPOCH*|FUNCNAME|IFS|LINENO|PWD|*RANDOM|SECONDS|SHLVL|_|k3_*|SHELLOPTS) ;;
            *) builtin declare -p "$k3_name" ;; esac
        done
        builtin declare -f; builtin alias -p; builtin umask -p; builtin shopt -p
        builtin printf 'builtin cd %q\n' "$PWD"
    } >|/run/state 2>/dev/null
}
shopt -s expand_aliases
trap k3_save EXIT
. /run/command
k3_code=$?; k3_save; exit $k3_code
"""


def shell_tool(sandbox: Sandbox) -> Tool:
    async def shell(command: str) -> str:
        """Runs a bash command. Files, the folder and variables persist."""
        if "\0" in command or len(command.encode()) > _LONGEST_COMMAND:
            raise ToolError(f"A command can have no NUL, and at most {_LONGEST_COMMAND} bytes.")
        writing = f"printf %s {shlex.quote(command)} >|/run/command"
        ran = await sandbox.execute(["bash", "-c", _RESUMING, "bash"], sandbox.limits.command_seconds, before=writing)
        return ran.output + (f"[exit code {ran.code}]" if ran.code else "")

    return Tool.of(shell)
