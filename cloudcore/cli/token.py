"""`cloudcore token`."""

import asyncio

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace


def token(
    kubeconfig: Kubeconfig = None, system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE
) -> None:
    """Print a token that lets devices join for one day.

    The cluster keeps only its hash, so it cannot be shown again.

    Example:
      TOKEN=$(cloudcore token)
    """
    from cloudcore.kube.api import connect
    from cloudcore.trust.authority import load_authority
    from cloudcore.trust.tokens import create_token, sweep_tokens

    async def work() -> None:
        async with connect(kubeconfig) as api:
            await api.check()
            authority = await load_authority(api, system_namespace)
            await sweep_tokens(api, system_namespace)
            print((await create_token(api, system_namespace, authority.pin)).reveal())

    asyncio.run(work())
