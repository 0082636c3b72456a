"""`cloudcore dashboard` as a process."""

import re
from pathlib import Path

from lab.process import Process
from lab.site import CLOUDCORE, Site


class DashboardRelay(Process):
    def __init__(self, site: Site, kubeconfig: Path | None = None) -> None:
        kubeconfig = kubeconfig or site.cluster.kubeconfig
        command = [*CLOUDCORE, "dashboard", "--no-open", f"--kubeconfig={kubeconfig}"]
        super().__init__(command, site.folder / f"dashboard-{kubeconfig.stem}.log")

    @property
    def link(self) -> str:
        """Empty until it is printed."""
        return "".join(re.findall(r"^(http://\S+)\n", self.log(), re.MULTILINE)[-1:])

    def is_ready(self) -> bool:
        return bool(self.link)
