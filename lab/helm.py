"""Stock Helm, on our chart or a test's own, with its caches and settings kept out of the user's home."""

import json
import subprocess
from pathlib import Path

import yaml

from lab import ROOT
from lab.client import Json
from lab.process import run
from lab.programs import program

CHART = ROOT / "deploy" / "helm" / "kubetether"


class Helm:
    """Without a kubeconfig it gets an empty one, and so reaches no cluster."""

    def __init__(self, folder: Path, namespace: str, kubeconfig: Path | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if kubeconfig is None:
            kubeconfig = folder / "empty.kubeconfig"
            kubeconfig.touch(mode=0o600)
        self._folder = folder
        self._flags = [f"--kubeconfig={kubeconfig}", f"--namespace={namespace}"]
        self._environment = {f"HELM_{part}_HOME": str(folder) for part in ("CACHE", "CONFIG", "DATA")}
        self._environment["KUBECACHEDIR"] = str(folder)

    def __call__(
        self, *arguments: str | Path, values: Json | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        command = [program("helm"), *arguments, *self._flags]
        if values is not None:
            path = self._folder / "values.json"
            path.write_text(json.dumps(values))
            command.append(f"--values={path}")
        return run(command, check=check, environment=self._environment, timeout_seconds=280)

    def deploy(
        self, release: str, *manifests: Json, timeout_seconds: int = 120
    ) -> subprocess.CompletedProcess[str]:
        """Installs or upgrades a chart of these manifests, with `--wait`. The caller checks the exit code."""
        chart = self._folder / "charts" / release
        (chart / "templates").mkdir(parents=True, exist_ok=True)
        (chart / "Chart.yaml").write_text(
            json.dumps({"apiVersion": "v2", "name": release, "version": "1.0.0"})
        )
        # Read as a file, so that Helm leaves the tasks' own templates alone.
        (chart / "manifests.yaml").write_text(yaml.safe_dump_all(manifests))
        (chart / "templates" / "all.yaml").write_text('{{ .Files.Get "manifests.yaml" }}')
        flags = ["--install", "--wait", f"--timeout={timeout_seconds}s"]
        return self("upgrade", release, chart, *flags, check=False)

    def template(self, values: Json, chart: Path = CHART) -> list[Json]:
        text = self("template", "kubetether", chart, values=values).stdout
        return [manifest for manifest in yaml.safe_load_all(text) if manifest]
