from lab.manifests import config_map, sync_policy
from lab.ports import reserved_port
from lab.site import Cloud
from lab.waiting import until, until_equal


def test_a_standby_takes_over_from_a_leader_that_stops_or_freezes(site, tmp_path):
    site.api.create(sync_policy("all"))
    edge, first = site.add_edge("till"), site.cloud

    def delivered_by(leader, name):
        site.api.create(config_map(name, {}))
        until(lambda: edge.api.find("ConfigMap", name), f"{name} to arrive", 60)
        until_equal(lambda: leader.metric("kubetether_sessions"), 1, "the leader's session")

    with (
        reserved_port() as port,
        Cloud(tmp_path, port, site.cluster.kubeconfig, site.broker.url, ()) as second,
    ):
        second.wait_for_log("standing by")
        delivered_by(first, "one")
        kept = edge.api.get("ConfigMap", "one")
        assert second.metric("kubetether_sessions") == 0

        assert first.stop() == 0
        lease = site.api.get("Lease", "cloudcore", "kubetether")
        assert f"standing by: {lease['spec']['holderIdentity']} leads" not in second.log()  # it has resigned
        delivered_by(second, "two")

        first.start()
        second.pause()
        delivered_by(first, "three")
        second.resume()
        second.wait_for_log("taken over(?s:.*)standing by")
        delivered_by(first, "four")
        assert second.metric("kubetether_sessions") == 0
        # Had it been removed and sent again at any point, the edge would have given it another version.
        assert edge.api.get("ConfigMap", "one") == kept
