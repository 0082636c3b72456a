"""Runs a program with a list of arguments, and no shell."""

from edgecore.tasks.modules.contract import Arguments, Context, Result
from edgecore.tasks.process import NotStarted, run_process
from edgecore.tasks.rendering import Variables


async def run(args: Arguments, variables: Variables, context: Context) -> Result:
    args = await context.renderer.render_text(args, variables)
    return await execute(args["argv"], args, context)


async def execute(argv: list[str], rendered: Arguments, context: Context) -> Result:
    try:
        ended = await run_process(
            argv, rendered.get("chdir"), rendered.get("env", {}), context.on_start, context.on_cut
        )
    except NotStarted as fault:
        return Result(rc=fault.rc, error=str(fault))
    error = f"killed by signal {-ended.rc}" if ended.rc < 0 else f"exit code {ended.rc}"
    return Result(ended.stdout, ended.stderr, ended.rc, error if ended.rc else "")
