"""`cloudcore install`."""

import asyncio

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace


def install(
    kubeconfig: Kubeconfig = None, system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE
) -> None:
    """Install the CRDs, the admission policies, the namespace and the CA. Safe to repeat.

    A CA that is already there is kept, and so are KubeEdge's CRDs.

    Example:
      cloudcore install --kubeconfig ~/.kube/shops
    """
    from cloudcore.install.address_readers import install_address_readers
    from cloudcore.install.admission import install_admission_policies
    from cloudcore.install.crds import install_crds
    from cloudcore.kube.api import connect
    from cloudcore.trust.authority import install_authority

    async def work() -> None:
        async with connect(kubeconfig) as api:
            await api.check()
            print(*await install_authority(api, system_namespace), sep="\n")
            print(await install_address_readers(api, system_namespace))
            print(*await install_crds(api), sep="\n")
            print(*await install_admission_policies(api, system_namespace), sep="\n")

    asyncio.run(work())
    print(
        "Next, run `cloudcore check`: it finds what in this cluster would harm devices, or be harmed by them."
    )
