"""Fails unless every condition holds."""

from edgecore.tasks.modules.contract import Arguments, Context, Result
from edgecore.tasks.rendering import Variables
from kubetether.logs import printable


async def run(args: Arguments, variables: Variables, context: Context) -> Result:
    for condition in args["that"]:
        if not await context.renderer.holds([condition], variables):
            message = await context.renderer.render_text(args.get("msg", ""), variables)
            return Result(error=printable(message.strip() or f"assertion failed: {condition}", 1000))
    return Result()
