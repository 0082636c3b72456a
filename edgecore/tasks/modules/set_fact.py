"""Sets variables for the tasks that follow."""

from edgecore.tasks.modules.contract import Arguments, Context, Result
from edgecore.tasks.rendering import Variables


async def run(args: Arguments, variables: Variables, context: Context) -> Result:
    return Result(facts=await context.renderer.render(args, variables))
