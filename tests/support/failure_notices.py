"""What a failure leaves outside the object that failed."""

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, read_vitals
from lab.waiting import until


def failure_notices(site, uid, reason, node, words):
    """The message of an object's Event, and the node's last error once that has these words."""

    def last_error():
        vitals = read_vitals(site.api.within(LEASE_NAMESPACE).get("Lease", node))
        return vitals and words in vitals.last_error and vitals.last_error

    fields = f"involvedObject.uid={uid},reason={reason}"
    events = until(lambda: site.cluster.api.list("Event", fields=fields), "the Event")
    return events[0]["message"], until(last_error, "the node's last error")
