"""EdgeRollout: decides which version of an object each node gets, and moves the nodes to a new one in waves.

What is stored or shown:

    spec, status, requests   the resource, as users write and read it
    state, snapshots, store  the leader's decisions and the revisions' objects, in Secrets

On every replica, from the stored state alone:

    staging        each node's version of each object, in the desired state
    pod_templates  keeps a DaemonSet's new template from the nodes that were not given it
    reports        which revision each node has on disk, for the leader

On the leader:

    controller, runner          start-up and deletion; one reconcile, with `spec_checks`, `facts` and `pods`
    loader                      loads the history, and decides when the objects are read
    reviser                     makes revisions and answers requests, with `edits`, `capture`, `candidates`,
                                `selection` and `history`
    progress                    the waves, with `waves` and `transitions`
    node_steps                  one node's way to a revision, with `changes` and `health`
    pulls, pod_deleter          what a saved state asks of the nodes and the cluster
    status_text, status_writer  the status and the Events
"""
