"""Runs kubetether on real servers on one machine, for the tests, the demo, the benchmark and the fault campaign.

It may import any of the product's packages, and none of them imports it. Each row uses only the rows below it:

    __main__                                     `python -m lab`
    bench/ chaos/ simulation/ compose/ fuzz      the programs behind make's targets and docker-compose.yml
    releases lowest bundle                       packaging: old releases, lowest versions, the offline bundle
    demo/                                        the tour
    world/ dashboard                             machines with real kubelets; the dashboard as a process
    site                                         a broker, cloudcore and edges, as processes
    servers/ busy_cluster                        etcd, kube-apiserver, Mosquitto, registries, relays; other teams
    manifests helm argocd namespaces             test objects, deployment tools, private Linux namespaces
    client process programs ports images clocks  a Kubernetes client, child processes, downloads, and so on
    waiting unit_guard                           the one polling loop; the guard of tests/unit
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]  # of the checkout
