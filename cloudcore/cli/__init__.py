"""The `cloudcore` program: one module for each command. Nothing else in cloudcore may import this package.

Each command imports what it needs when it runs, so that `--help` is quick.
"""

from cloudcore.cli import (
    broker_config,
    ca,
    check,
    dashboard,
    describe,
    image,
    install,
    logs,
    pause,
    pin,
    rollout,
    run,
    status,
    token,
    wait,
    why,
)
from kubetether.cli import make_app, run_app
from kubetether.errors import UserError

_HELP = """Sync Kubernetes objects to edge devices. cloudcore runs beside the cluster, and edgecore on each device.

Every flag can also be set as CLOUDCORE_<FLAG>, or in a YAML file given with --config.

Example:
  cloudcore install
  cloudcore check
  cloudcore run --broker mqtt://broker.example.com --listen 0.0.0.0:8443
  cloudcore token
"""


def main() -> None:
    app = make_app("cloudcore", _HELP)
    for command in (install.install, broker_config.broker_config, run.run, token.token, pin.pin, logs.logs):
        app.command()(command)
    app.command()(check.check)
    app.command()(status.status)
    app.command()(describe.describe)
    app.command()(why.why)
    app.command()(wait.wait)
    app.command()(pause.pause)
    app.command()(pause.resume)
    app.command()(dashboard.dashboard)
    app.add_typer(image.app, name="image")
    app.add_typer(rollout.app, name="rollout")
    app.add_typer(ca.app, name="ca")
    run_app(app, _explain)


def _explain(error: BaseException) -> UserError | None:
    from cloudcore.kube.errors import ApiError

    if not isinstance(error, ApiError):
        return None
    if error.status == 0:
        return UserError(error.message, "check that the cluster is up and that --kubeconfig names it")
    remedies = {
        401: "renew the credentials in the kubeconfig",
        403: "use a kubeconfig whose user may do this",
        404: "check that the kubeconfig names the right cluster, and run `cloudcore install`",
    }
    transient = error.transient or error.status == 409
    remedy = remedies.get(error.status, "try again" if transient else "correct what the message names")
    return UserError(f"the API server answered {error.status}: {error.message}", remedy)
