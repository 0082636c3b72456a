"""The configuration with which a stock containerd uses the mirror for every registry."""

import json
from pathlib import Path

from edgecore.localapi.certificate import KUBELET_CLIENT_FILE, SERVING_FILE

_FOLDER = "/etc/containerd/certs.d"
# `server` replaces the registry. Under [host], containerd would go on to the registry after any error.
# containerd 1.6 ignores a file that lacks the [host] table.
_HOSTS_FILE = """\
# Save this as {folder}/_default/hosts.toml. A registry with a folder of its own there does not use it.
# containerd must read that folder. Set this in /etc/containerd/config.toml, and restart containerd.
# With `version = 2`:
#   [plugins."io.containerd.grpc.v1.cri".registry]
#   config_path = "{folder}"
# With `version = 3`:
#   [plugins."io.containerd.cri.v1.images".registry]
#   config_path = "{folder}"
# Remove any `mirrors` table there, which containerd refuses beside config_path. Then run `edgecore doctor`.
server = "https://{address}"
capabilities = ["pull", "resolve"]
ca = {ca}
client = {client}

[host]
"""


def hosts_file(address: str, data_dir: Path) -> str:
    ca, client = (
        json.dumps(str(data_dir.absolute() / name), ensure_ascii=False)
        for name in (SERVING_FILE, KUBELET_CLIENT_FILE)
    )
    return _HOSTS_FILE.format(folder=_FOLDER, address=address, ca=ca, client=client)
