"""The job engine: runs a job on many nodes, with limited concurrency, deadlines and a failure tolerance.

A job is a cluster-scoped object, such as an ImagePrePullJob or a Pipeline. What a node is sent for it is a work
item, which travels through the desired state like any other object. The node answers with reports.

    controller     the base of every controller that sends work: start-up, and the handlers that are wired
    engine         one controller for each job kind: starts, restores and ends its jobs
    runner         one reconcile of a running job; `run_once` adds the rules for work that must not repeat
    kind           the interface that a job kind implements
    schedule       which nodes start next, and which have timed out
    budget_waits   the words for nodes that wait for their budgets
    state          the job state; `state_secret` saves it, so that it survives a restart
    dispatch       assigns work items to nodes
    status_writer  the job's status and Events

To add a kind of job, follow `cloudcore.controllers.prepull`:

1. proto/work/NAME.py: the kind and spec of the work item, and the report. `edgecore status` names the work by
   the spec's `title` or `job` field. Add the kind to `WORK_KINDS` in cloudcore/ha/messages.py.
2. edgecore: a `Worker` (edgecore/agent/work.py) for that kind, added to `_workers` in edgecore/wiring.py.
3. The resource: a CRD in cloudcore/install/crds, a `Resource` in cloudcore/kube/resources.py (a new API group
   also goes in `_OWN_GROUPS` there), and a row in `cloudcore.controllers.annotations`. In deploy/: the chart's
   cloudcore-rbac.yaml and install.yaml, and argocd/health.yaml.
4. If the spec names a Secret: the resource and that field in cloudcore/install/admission/secret-readers.yaml.
   Otherwise an author could send a node Secrets that they may not read.
5. cloudcore/controllers/NAME/kind.py: a subclass of `JobKind`, added to `job_kinds` in cloudcore/parts.py.
   The folder needs a layer in pyproject.toml.
6. To show it: `JOB_READERS` in cloudcore/summaries/job_status.py and the help in cloudcore/cli/wait.py; `_work`
   in cloudcore/controllers/nodes/vitals_tracker.py; and in cloudcore/web/dashboard, jobs.py, routes.py and
   static/index.html, jobs.js and main.js.
7. A manifest in examples/, a page in docs/reference, and its conditions in docs/reference/status.md.

This package imports no controller but `annotations`, and knows no job kind.
"""
