from datetime import timedelta
from types import SimpleNamespace

import pytest

from cloudcore.kube.api import connect
from cloudcore.trust.authority import load_authority
from cloudcore.trust.tokens import TokenOptions, create_token
from cloudcore.web.join import join_routes
from edgecore.identity.join import enroll
from support.edge_nodes import delete_bound_pods
from support.join_server import BROKERS, serving


@pytest.fixture
async def cloud(installation, cluster):
    """The join routes on a cluster with no Nodes. `replica_routes` makes those of another cloudcore."""
    cluster.api.delete_all("Node")
    delete_bound_pods(cluster.api)
    async with connect(cluster.kubeconfig) as api:
        authority = await load_authority(api, "kubetether")

        def replica_routes(api=api, **options):
            return join_routes(api, lambda: authority, "kubetether", BROKERS, "prefix", **options)

        def mint(lifetime=timedelta(days=1), **options):
            return create_token(api, "kubetether", authority.pin, lifetime, TokenOptions(**options))

        routes, token = replica_routes(), await mint()
        async with serving(routes, authority) as url:

            def join(node, folder, token=token, url=url, proxy=None):
                return enroll(url, token.reveal(), node, folder, proxy)

            yield SimpleNamespace(
                api=api,
                authority=authority,
                routes=routes,
                token=token,
                url=url,
                join=join,
                mint=mint,
                replica_routes=replica_routes,
            )
    cluster.api.delete_all("Node")
