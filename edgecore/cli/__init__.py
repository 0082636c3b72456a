"""The `edgecore` program. Each command imports what it needs when it runs, so that the daemon is small."""

from edgecore.cli import doctor, get, images, join, kubelet_config, reset, run, service, status
from kubetether.cli import make_app, run_app

_HELP = """Keeps Kubernetes objects in step on edge devices: the device's side.

Every flag can also be set as EDGECORE_<FLAG>, or in a YAML file given with --config.

Example:
  edgecore join https://cloud.example.com:8443 --token "$TOKEN"
  edgecore run
  edgecore get
"""


def main() -> None:
    app = make_app("edgecore", _HELP)
    for command in (
        join.join,
        run.run,
        status.status,
        doctor.doctor,
        get.get,
        images.images,
        kubelet_config.kubelet_config,
        service.service,
        reset.reset,
    ):
        app.command()(command)
    run_app(app)
