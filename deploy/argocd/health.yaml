# Health checks for Argo CD, as a patch to its settings:
#   kubectl -n argocd patch configmap argocd-cm --patch-file deploy/argocd/health.yaml
# One script serves every kind. It needs none of the Lua libraries that Argo CD does not load by default.
data:
  resource.customizations.health.kubetether.io_SyncPolicy: &check |
    local status = obj.status or {}
    if status.observedGeneration ~= nil and status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "cloudcore has not reported on this spec yet"}
    end

    local healthOf = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.status == "True" and healthOf[condition.type] ~= nil then
        return {status = healthOf[condition.type], message = condition.message}
      end
    end

    -- Receipts have no conditions, and KubeEdge's own CRDs have no place for any.
    if status.objectResourceVersion ~= nil and status.objectResourceVersion ~= "0" then
      return {status = "Healthy", message = "the node has the object"}
    end
    if obj.kind == "ImagePrePullJob" and (status.phase == "Failure" or status.state == "Failed") then
      return {status = "Degraded", message = status.reason}
    end
    if obj.kind == "ImagePrePullJob" and (status.phase == "Completed" or status.state == "Successful") then
      local keep = (obj.metadata.annotations or {})["kubetether.io/keep"]
      if obj.metadata.generation > 1 and keep ~= "true" then
        return {status = "Degraded", message = "the spec was edited: delete the job and apply it again"}
      end
      return {status = "Healthy", message = status.reason}
    end
    return {status = "Progressing", message = status.reason}
  resource.customizations.health.kubetether.io_ClusterSyncPolicy: *check
  resource.customizations.health.kubetether.io_Pipeline: *check
  resource.customizations.health.kubetether.io_Task: *check
  resource.customizations.health.kubetether.io_EdgeMachine: *check
  resource.customizations.health.kubetether.io_EdgeApp: *check
  resource.customizations.health.kubetether.io_EdgeRollout: *check
  resource.customizations.health.operations.kubeedge.io_ImagePrePullJob: *check
  resource.customizations.health.reliablesyncs.kubeedge.io_ObjectSync: *check
  resource.customizations.health.reliablesyncs.kubeedge.io_ClusterObjectSync: *check
