"""Writes a file. What comes from a ConfigMap or a Secret is written as it is."""

from edgecore.tasks.modules.contract import Arguments, Context, Result
from edgecore.tasks.modules.destination import put
from edgecore.tasks.modules.source import read_source
from edgecore.tasks.rendering import Variables


async def run(args: Arguments, variables: Variables, context: Context) -> Result:
    if "content" in args:
        data = (await context.renderer.render_text(args["content"], variables)).encode()
    else:
        data = (await read_source(args, variables, context)).data
    return await put(data, args, variables, context)
