from prometheus_client import CollectorRegistry, Histogram

from cloudcore.controllers.nodes.lag import LagHistogram


def test_the_samples_are_those_of_the_librarys_histogram():
    ours = LagHistogram()
    bounds = (0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600, 3600, 86400)
    stock = Histogram("kubetether_delivery_lag_seconds", "", buckets=bounds, registry=CollectorRegistry())
    for seconds in (-5, 0, 0.025, 0.026, 1, 1, 59.5, 86400, 1e6):
        ours.observe(seconds)
        stock.observe(max(seconds, 0))

    def samples(collector):
        (family,) = collector.collect()
        return {(one.name, str(one.labels)): one.value for one in family.samples if "created" not in one.name}

    assert samples(ours) == samples(stock)
